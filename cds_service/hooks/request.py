"""The hook request: https://cds-hooks.hl7.org/2.0/#calling-a-cds-service."""

import codecs
import re
from typing import Annotated

import msgspec

from cds_service.errors import InvalidRequestError

# Epic's ids have up to about 200 characters. Control characters are invalid in an id, a URL or a header.
type Identifier = Annotated[str, msgspec.Meta(min_length=1, max_length=512, pattern=r"^[^\x00-\x1f\x7f]*\Z")]

JSON_NULL = msgspec.Raw(b"null")

_REQUIRED_CONTEXT = {
    "org.immunecds.eeg-result": ("diagnostic_report_id",),
    "order-sign": ("draft_orders",),
    "order-select": ("draft_orders", "selections"),
}
_NON_CLINICIAN_USER = re.compile(r"(^|/)(Patient|RelatedPerson)/", re.IGNORECASE)


class _Message(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    pass


class HookContext(_Message, frozen=True, kw_only=True):
    patient_id: Identifier
    user_id: Identifier
    draft_orders: msgspec.Raw = JSON_NULL
    selections: tuple[str, ...] | None = None
    diagnostic_report_id: Identifier | None = None


class FhirAuthorization(msgspec.Struct, frozen=True):
    access_token: Annotated[str, msgspec.Meta(pattern=r"^[ -~]+\Z")]


class HookRequest(_Message, frozen=True, kw_only=True):
    hook: Identifier
    hook_instance: Identifier
    context: HookContext
    prefetch: dict[str, msgspec.Raw] | None = None
    fhir_server: Annotated[str, msgspec.Meta(max_length=2000, pattern=r"^[^\x00-\x1f\x7f]*\Z")] | None = None
    fhir_authorization: FhirAuthorization | None = None

    def __post_init__(self) -> None:
        for name in _REQUIRED_CONTEXT.get(self.hook, ()):
            if getattr(self.context, name) in (None, JSON_NULL):
                json_name = re.sub("_(.)", lambda match: match[1].upper(), name)
                raise ValueError(f"{self.hook} needs `context.{json_name}`")
        if not self.patient_id.strip(". "):
            raise ValueError("`context.patientId` is not an id")
        # Both ids are in one index entry, whose size in bytes PostgreSQL limits.
        if max(len(self.context.patient_id.encode()), len(self.context.user_id.encode())) > 512:
            raise ValueError("`context.patientId` or `context.userId` is longer than 512 bytes")
        if self.fhir_authorization and not self.fhir_server:
            raise ValueError("`fhirAuthorization` needs `fhirServer`")

    @property
    def patient_id(self) -> str:
        return self.context.patient_id.removeprefix("Patient/")

    @property
    def is_user_clinician(self) -> bool:
        user_id = self.context.user_id
        return not _NON_CLINICIAN_USER.search(user_id) and user_id != self.patient_id


def parse_request_body[T](body: bytes, message_type: type[T]) -> T:
    """Decode the JSON `body` as `message_type`, or raise `InvalidRequestError`."""
    try:
        return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=message_type)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"The request is not valid: {error}.") from error
    except ValueError as error:
        raise InvalidRequestError("The request is not well-formed UTF-8 JSON.") from error
