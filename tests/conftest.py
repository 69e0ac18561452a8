import logging
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # for tests that load onnxruntime before any of our packages
os.environ["TZ"] = "UTC"  # the time zone of dates without an offset, unless a test sets another
# A shell starts a background job with SIGINT ignored, and the tests' subprocesses would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite("tests.serving")

settings.register_profile(
    "seeded", derandomize=True, max_examples=50, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def hook_exceptions():
    """Collect the exceptions that hooks log, and raise the first one at teardown.

    A hook that crashes still returns a card, which must not let a test pass.
    """
    exceptions = []

    def collect_exception(record):
        if getattr(record, "fields", {}).get("cause") == "error":
            exceptions.append(record.exc_info[1])
        return True

    logging.getLogger("immune-cds").addFilter(collect_exception)
    yield exceptions
    logging.getLogger("immune-cds").removeFilter(collect_exception)
    if exceptions:
        raise exceptions[0]


@pytest.fixture(scope="session")
def data_directory():
    """Return the directory of public data, which is not part of the project."""
    if "IMMUNE_CDS_DATA" not in os.environ:
        pytest.skip("IMMUNE_CDS_DATA is not set to the directory of public data")
    return Path(os.environ["IMMUNE_CDS_DATA"])


@pytest.fixture(scope="session")
def vocabulary_sources():
    """Return the directory of the vocabulary's source tables, which is not part of the project."""
    if "IMMUNE_CDS_VOCABULARY" not in os.environ:
        pytest.skip("IMMUNE_CDS_VOCABULARY is not set to the directory of source tables")
    return Path(os.environ["IMMUNE_CDS_VOCABULARY"])


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """Return a shared test client, with authentication disabled and the time fixed at `NOW`."""
    from tests.serving import open_service

    return open_service(tmp_path_factory.mktemp("service"))


@pytest.fixture
def ehr():
    """Yield a scriptable mock FHIR server."""
    from tests.servers import run_mock_fhir_server

    with run_mock_fhir_server() as server:
        yield server


@pytest.fixture(scope="session")
def real_ehr(tmp_path_factory):
    """Yield a third-party FHIR server.

    Tests share it, so each test must give its patients unique ids.
    """
    from tests.servers import run_real_fhir_server

    with run_real_fhir_server(tmp_path_factory.mktemp("real-ehr")) as server:
        yield server


@pytest.fixture(scope="session")
def postgresql():
    from tests.servers import run_postgres_server

    with run_postgres_server() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    """Return the URL of an empty database, once for SQLite and once for PostgreSQL."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/cds.db"
    return request.getfixturevalue("postgresql").create_database()


@pytest.fixture(scope="module")
def module_scoped_ehr():
    """Yield the same mock FHIR server as `ehr`, with module scope."""
    from tests.servers import run_mock_fhir_server

    with run_mock_fhir_server() as server:
        yield server
