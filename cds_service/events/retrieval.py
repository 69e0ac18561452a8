"""Retrieval of a report's results and recording.

They come from the notification, an allowed server or the recordings directory.
"""

import base64
import math
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO
from urllib.parse import unquote, urlsplit

import msgspec

from cds_service.ehr.client import FetchError, FhirClient, ResponseTooLargeError
from cds_service.events.notification import ReportPayload
from cds_service.events.reading import UnusableError
from eeg_features.formats import SUFFIXES
from fhir_mapping.fhir.decoding import decode_resource
from fhir_mapping.fhir.resources import (
    Attachment,
    Binary,
    ClinicalResource,
    DocumentReference,
    Media,
    Observation,
    Reference,
)

MAX_RECORDING_GB = 4
# Base64 inside JSON cannot be streamed, and is held in memory.
MAX_JSON_MB = 64
MAX_REFERENCES = 200
RESOURCE_TIMEOUT_SECONDS = 30
RECORDING_TIMEOUT_SECONDS = 1800

_NON_SIGNAL_CONTENT_TYPE = re.compile(
    r"text/|image/|video/|audio/|.*(pdf|rtf|msword|officedocument|html|dicom)"
)
_FILE_SIGNATURES = (b"0", b"\xffBIOSEMI")

# Creates a client for the report's server, given an overall timeout in seconds.
type ClientFactory = Callable[[float], FhirClient]


class _ResourceIdentity(msgspec.Struct, rename="camel"):
    resource_type: str = ""
    id: str = ""


class ReportRetriever:
    """A resolver of one report's references, limited to MAX_REFERENCES."""

    def __init__(
        self,
        payload: ReportPayload,
        patient_id: str,
        client_factory: ClientFactory,
        recordings_directory: Path | None,
    ) -> None:
        self.report = payload.report
        self._payload = payload
        self._patient_id = patient_id
        self._client_factory = client_factory
        self._recordings_directory = recordings_directory
        contained = {f"#{_parse_identity(document).id}": document for document in self.report.contained}
        self._local_resources = payload.included | contained
        self._reference_count = 0

    def fetch_results(self) -> tuple[list[Observation], FetchError | UnusableError | None]:
        """Return the report's Observations, including panel members, and the first error, if any.

        After an error the remaining results are tried for RESOURCE_TIMEOUT_SECONDS, because one of them may
        report a seizure.
        """
        observations: dict[str, Observation] = {}
        stack = [result.reference for result in self.report.result]
        first_error = None
        deadline = math.inf
        while stack and time.monotonic() < deadline:
            reference = stack.pop()
            if reference and reference not in observations:
                try:
                    observations[reference] = self._fetch_observation(reference)
                    stack += [member.reference for member in observations[reference].has_member]
                except (FetchError, UnusableError) as error:
                    first_error = first_error or error
                    deadline = min(deadline, time.monotonic() + RESOURCE_TIMEOUT_SECONDS)
                    if self._reference_count > MAX_REFERENCES:
                        break
        return list(observations.values()), first_error

    def _fetch_observation(self, reference: str) -> Observation:
        try:
            result = decode_resource(self._fetch_document(reference))
        except ValueError:
            result = None
        if not isinstance(result, Observation) or result.modifier_extension:
            raise UnusableError("one of the report's results is not a readable Observation")
        self._check_patient(result)
        return result

    @contextmanager
    def open_recording(self) -> Iterator[Path]:
        """Yield the path of the first attachment that is a recording.

        A download goes to an unnamed temporary file, so that not even a crash leaves it on disk.
        """
        references = [media.link.reference for media in self.report.media]
        attachments = [
            *self.report.presented_form,
            *(Attachment(url=reference) for reference in references if reference),
        ]
        with tempfile.TemporaryFile() as temporary_file:
            error_to_raise: Exception | None = None
            while attachments:
                try:
                    resolved = self._resolve_attachment(attachments.pop(0), temporary_file)
                except (FetchError, UnusableError) as error:
                    # Another attachment may be the recording. If none is, prefer an error that is retried.
                    if not isinstance(error_to_raise, FetchError):
                        error_to_raise = error
                    continue
                if isinstance(resolved, Path):
                    yield resolved
                    return
                attachments[:0] = resolved
        raise error_to_raise or UnusableError(
            "the report has neither coded findings nor an EDF or BDF recording"
        )

    def _resolve_attachment(
        self, attachment: Attachment, temporary_file: IO[bytes]
    ) -> Path | list[Attachment]:
        """Return the recording's path, or the further attachments that `attachment` references."""
        reference = attachment.url
        if _NON_SIGNAL_CONTENT_TYPE.match(attachment.content_type.lower()):
            return []
        temporary_file.seek(0)
        temporary_file.truncate()
        if len(attachment.data) > len(b"null"):
            temporary_file.write(_decode_base64(attachment.data))
        elif not reference:
            return []
        elif reference in self._local_resources:
            return self._extract_attachments(self._fetch_document(reference))
        elif _is_file_reference(reference):
            return self._resolve_local_path(reference)
        elif Reference(reference).target.startswith(("Media/", "DocumentReference/")):
            return self._extract_attachments(self._fetch_document(reference))
        else:
            self._download_recording(reference, attachment.content_type, temporary_file)
        size = temporary_file.tell()
        temporary_file.seek(0)
        leading_bytes = temporary_file.read(256)
        temporary_file.seek(0)
        if leading_bytes.startswith(_FILE_SIGNATURES):
            temporary_file.flush()
            return Path(f"/dev/fd/{temporary_file.fileno()}")
        if not leading_bytes.lstrip().startswith(b"{"):
            return []
        if size > MAX_JSON_MB * 2**20:
            raise UnusableError(
                f"the server wraps the recording in JSON, which is limited to {MAX_JSON_MB} MB"
            )
        return self._extract_attachments(temporary_file.read())

    def _extract_attachments(self, document: bytes | msgspec.Raw) -> list[Attachment]:
        self._count_reference()
        if _parse_identity(document).resource_type not in ("Binary", "Media", "DocumentReference"):
            return []
        try:
            resource = msgspec.json.decode(document, type=Binary | Media | DocumentReference)
        except ValueError as error:
            raise UnusableError("the resource that holds the recording is malformed") from error
        if isinstance(resource, Binary):
            return [Attachment(resource.content_type, resource.data)]
        self._check_patient(resource)
        if resource.status in ("entered-in-error", "superseded", "not-done"):
            raise UnusableError(f"the recording's status is {resource.status}")
        if isinstance(resource, Media):
            return [resource.content]
        return [content.attachment for content in resource.content]

    def _fetch_document(self, reference: str) -> bytes | msgspec.Raw:
        self._count_reference()
        if reference in self._local_resources:
            return self._local_resources[reference]
        client = self._create_client(reference, RESOURCE_TIMEOUT_SECONDS)
        try:
            document = client.download(reference, max_bytes=MAX_JSON_MB * 2**20)
        except ResponseTooLargeError as error:
            raise UnusableError(f"the report refers to a resource of more than {MAX_JSON_MB} MB") from error
        if not _parse_identity(document).resource_type:
            raise FetchError("the server's answer was not FHIR")
        return document

    def _download_recording(self, reference: str, content_type: str, temporary_file: IO[bytes]) -> None:
        self._count_reference()
        # For any non-FHIR Accept header, a server sends a Binary's raw content.
        declared_types = [content_type] if re.fullmatch(r"[\w.+-]+/[\w.+-]+", content_type, re.ASCII) else []
        accept = ", ".join([*declared_types, "application/octet-stream", "*/*;q=0.1"])
        leading_bytes = b""
        try:
            client = self._create_client(reference, RECORDING_TIMEOUT_SECONDS)
            for chunk in client.stream_body(reference, accept, MAX_RECORDING_GB * 2**30):
                temporary_file.write(chunk)
                leading_bytes += chunk[: 8 - len(leading_bytes)]
                is_too_large_for_json = temporary_file.tell() > MAX_JSON_MB * 2**20
                if is_too_large_for_json and not leading_bytes.startswith(_FILE_SIGNATURES):
                    return  # neither a recording nor a JSON wrapper of one
        except ResponseTooLargeError as error:
            raise UnusableError(f"the recording is larger than {MAX_RECORDING_GB} GB") from error

    def _create_client(self, reference: str, timeout_seconds: float) -> FhirClient:
        if reference.startswith(("#", "urn:")):
            raise UnusableError("the report refers to something that was not sent with it")
        client = self._client_factory(timeout_seconds)
        if not client.is_url_allowed(reference):
            raise UnusableError("the report refers to a server that this service may not contact")
        return client

    def _resolve_local_path(self, reference: str) -> Path:
        if self._recordings_directory is None:
            raise UnusableError("the recording is a file, and no recordings folder is configured")
        outside_error = UnusableError("the recording is not in the recordings folder")
        try:
            url_parts = urlsplit(reference)
            # resolve() follows symbolic links, which could otherwise escape the directory.
            path = (self._recordings_directory / unquote(url_parts.path)).resolve()
        except (ValueError, OSError, RuntimeError) as error:
            raise outside_error from error
        is_local = url_parts.netloc in ("", "localhost")
        if not is_local or not path.is_relative_to(self._recordings_directory.resolve()):
            raise outside_error
        if not path.is_file():
            # The report may have arrived before its file was copied, so this error is retried.
            raise FetchError("the recording is missing from the recordings folder")
        return path

    def _check_patient(self, resource: ClinicalResource) -> None:
        if resource.subject.reference in ("", self.report.subject.reference):
            return
        if self._payload.resolve_patient_id(resource.subject) != self._patient_id:
            raise UnusableError(f"the report refers to another patient's {type(resource).__name__}")

    def _count_reference(self) -> None:
        self._reference_count += 1
        if self._reference_count > MAX_REFERENCES:
            raise UnusableError(f"the report leads to more than {MAX_REFERENCES} resources")


def _is_file_reference(reference: str) -> bool:
    """Return whether `reference` is a `file:` URL, or a path with a recording's suffix."""
    if reference.lower().startswith("file:"):
        return True
    is_on_server = "://" in reference or reference.startswith(("Binary/", "Media/", "DocumentReference/"))
    return reference.lower().endswith(SUFFIXES) and not is_on_server


def _parse_identity(document: bytes | msgspec.Raw) -> _ResourceIdentity:
    try:
        return msgspec.json.decode(document, type=_ResourceIdentity)
    except ValueError, RecursionError:
        return _ResourceIdentity()


def _decode_base64(data: msgspec.Raw) -> bytes:
    try:
        return base64.b64decode("".join(msgspec.json.decode(data, type=str).split()), validate=True)
    except ValueError as error:
        raise UnusableError("the recording's data is not base64") from error
