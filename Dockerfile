# Any image with Python 3.14 and its venv module will do.
ARG BASE=python:3.14-slim-trixie

FROM ${BASE} AS build
WORKDIR /source
COPY . .
RUN python3 -m venv /opt/immune-cds \
    && /opt/immune-cds/bin/pip install --no-cache-dir --constraint constraints.txt '.[postgres]' \
    && /opt/immune-cds/bin/pip uninstall --yes pip
# What the service never loads: test suites, Arrow's network and cloud libraries, ONNX Runtime's C library
# and conversion tools, and an older FHIR release.
RUN cd /opt/immune-cds/lib/python3*/site-packages \
    && find . -type d -name tests -prune -exec rm -r {} + \
    && rm -rf pyarrow/include pyarrow/*flight* pyarrow/*s3* pyarrow/*gcs* pyarrow/*azure* \
        onnxruntime/capi/libonnxruntime.so* onnxruntime/transformers onnxruntime/tools onnxruntime/quantization \
        fhir/resources/STU3
# If a newer library does need one of those, the build fails here.
RUN /opt/immune-cds/bin/python -I -c "import fhir.resources.R4B.group, matplotlib.figure, onnxruntime, pyarrow.parquet, scipy.signal"

FROM ${BASE}
COPY --from=build /opt/immune-cds /opt/immune-cds
RUN useradd --uid 10001 --home-dir /data --no-create-home immune-cds \
    && install --directory --owner 10001 --mode 700 /data
ENV PATH=/opt/immune-cds/bin:$PATH OMP_NUM_THREADS=1 IMMUNE_CDS_STATE=/data
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=30s --timeout=5s --start-period=30s \
    CMD ["python3", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["immune-cds"]
CMD ["serve", "--config", "/config/immune-cds.toml", "--host", "0.0.0.0"]
