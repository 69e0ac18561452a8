"""The query for each prefetch key, in the subset of FHIR search that Epic and Oracle accept.

Epic rejects an Observation search with neither category nor code. Oracle has no `_sort`, and no `code` on
MedicationRequest or Condition. Neither supports `_include`.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import UTC, datetime, time, timedelta
from functools import lru_cache
from itertools import chain
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import replace

from cds_service.ehr.date_slices import ALL_TIME, TimeWindow
from fhir_mapping.features import feature_set
from fhir_mapping.fhir import resources
from fhir_mapping.terminology.concepts import OBSERVATIONS
from fhir_mapping.terminology.lookup import Terminology
from fhir_mapping.terminology.systems import LOINC, SNOMED
from immune_cds_core.values import GapCause, PrefetchKey

_PATIENT_TOKEN = "{{context.patientId}}"
# Oracle's maximums
_PAGE_SIZE = 200
_REPORT_PAGE_SIZE = 100
MAX_CODE_LIST_LENGTH = 1600  # IIS refuses a query string of more than 2,048 characters by default
SAFETY_QUERY_COUNT = 4  # so that a usual chart needs one page of each

# athenahealth supports only the first list. A drug that the patient reports has the intent `plan`.
COMMON_INTENTS = "order,plan"
OTHER_INTENTS = "original-order,reflex-order,filler-order,instance-order,proposal,option"

# The laboratory tests that the checkpoint inhibitor safety rules read.
SAFETY_TESTS = sorted(
    {
        name
        for declaration in feature_set("ici_dose", "ici_course").definitions.values()
        for name in declaration.observations
        if OBSERVATIONS[name].prefetch_key == "labs"
    }
)
_ASSESSMENTS = [name for name, concept in OBSERVATIONS.items() if concept.prefetch_key == "assessments"]
# LOINC codes of single-gene tests. The chart recognises such a test by its name, and needs no code.
_CODES_BY_GENE = {
    "ALK": ("78205-2", "78210-2"),
    "BRAF": ("53844-7", "58483-9", "85101-4"),
    "EGFR": ("21665-5", "55766-0"),
    "KRAS": ("21702-6", "53620-1", "75974-6", "81420-2", "82535-6", "85509-8"),
}
_GENE_TEST_CODES = tuple(chain.from_iterable(_CODES_BY_GENE.values()))
_ANY_DATE = TimeWindow(datetime(1901, 1, 1, tzinfo=UTC))
_STANDARD_SYSTEMS = {"loinc": LOINC, "snomed": SNOMED}


class Query(Struct, frozen=True):
    """A FHIR search for one patient's records."""

    prefetch_key: PrefetchKey
    type: type[resources.Resource]
    filter: str = ""
    is_dated: bool = False  # whether only recent records matter
    # The gap's cause if the server rejects the query. None means that a rejection is a failure.
    rejection_cause: GapCause | None = None
    # A supplement is a search by code for records that a key's main query can miss.
    # It is loaded with this key, which also gets the gap if it fails.
    supplemented_key: PrefetchKey | None = None
    code_lists: tuple[str, ...] = ()  # the `code` parameter, divided by test

    @property
    def template(self) -> str:
        """The CDS Hooks prefetch template."""
        if self.type is resources.Patient:
            return f"Patient/{_PATIENT_TOKEN}"
        page_size = _REPORT_PAGE_SIZE if self.type is resources.DiagnosticReport else _PAGE_SIZE
        return f"{self.type.__name__}?patient={_PATIENT_TOKEN}{self.filter}&_count={page_size}"

    def get_window(self, since: datetime | None) -> TimeWindow:
        """Return the time window to search for records from `since`.

        It starts on the previous day, because a server may interpret a bare date in any time zone.
        """
        if not (self.is_dated and since):
            return ALL_TIME
        return TimeWindow(datetime.combine(since - timedelta(days=1), time(), UTC))

    def add_filter(self, name: str, value: str) -> Query:
        """Return a copy with one more search parameter."""
        return replace(self, filter=f"{self.filter}&{name}={value}")

    def split_by_test(self) -> list[Query]:
        return [replace(self, filter=f"&code={codes}", code_lists=(codes,)) for codes in self.code_lists]

    def build_count_url(self, patient_id: str) -> str:
        """Return a search whose `total` is the number of matches that a search by date can find."""
        return re.sub(r"&_count=\d+", "&_count=1", self.build_url(patient_id, _ANY_DATE))

    def build_url(self, patient_id: str, window: TimeWindow = ALL_TIME) -> str:
        """Return the relative search URL for `patient_id`, limited to `window`.

        CDS Hooks 2.0 templates cannot contain a date, but direct queries can. Oracle requires the lower bound
        first, and a time on both bounds or on neither.
        """
        bounds = zip(("ge", "lt"), window, ALL_TIME, strict=True)
        date_parameters = (
            f"&date={prefix}{bound.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
            for prefix, bound, open_bound in bounds
            if bound != open_bound
        )
        return self.template.replace(_PATIENT_TOKEN, quote(patient_id, safe="")) + "".join(date_parameters)


def _format_token(system: str, code: str) -> str:
    """Return a token search value, escaped for FHIR and for a URL. With no system it matches any system."""
    escaped_parts = (re.sub(r"[\\|,$]", r"\\\g<0>", text) for text in (system, code) if text)
    return "|".join(quote(text, safe=":/") for text in escaped_parts)


def _list_standard_tokens(concept_name: str) -> list[str]:
    concept = OBSERVATIONS[concept_name]
    systems = ((LOINC, concept.loinc), (SNOMED, concept.snomed))
    return [_format_token(system, code) for system, codes in systems for code in codes]


def _join_tokens(tokens: Iterable[str]) -> list[str]:
    """Return comma-separated lists of `tokens`, each within `MAX_CODE_LIST_LENGTH` if a token allows it."""
    code_lists: list[str] = []
    for token in tokens:
        if code_lists and len(f"{code_lists[-1]},{token}") <= MAX_CODE_LIST_LENGTH:
            code_lists[-1] += f",{token}"
        else:
            code_lists.append(token)
    return code_lists


def _build_safety_query(code_list: str, code_lists_by_test: Iterable[str]) -> Query:
    """Return a supplementary query for the safety tests in `code_list`.

    Like laboratory reports, its results mostly repeat those of `labs`, so its gaps belong to `lab_reports`.
    """
    return Query(
        "labs",
        resources.Observation,
        f"&code={code_list}",
        is_dated=True,
        rejection_cause=GapCause.UNAVAILABLE,
        supplemented_key="lab_reports",
        code_lists=tuple(code_lists_by_test),
    )


def _build_standard_safety_queries() -> Iterator[tuple[str, Query]]:
    code_lists = [codes for name in SAFETY_TESTS for codes in _join_tokens(_list_standard_tokens(name))]
    for index in range(SAFETY_QUERY_COUNT):
        group = code_lists[index::SAFETY_QUERY_COUNT]
        yield f"safety_tests_{index + 1}", _build_safety_query(",".join(group), group)


_ASSESSMENT_TOKENS = [token for name in _ASSESSMENTS for token in _list_standard_tokens(name)]
_ASSESSMENT_TOKENS += [_format_token(LOINC, code) for code in _GENE_TEST_CODES]

# By prefetch key, which equals `Query.prefetch_key` except for a supplement.
QUERIES: dict[str, Query] = {
    query.prefetch_key: query
    for query in (
        Query("patient", resources.Patient),
        Query("encounters", resources.Encounter),
        Query("conditions", resources.Condition),
        Query("labs", resources.Observation, "&category=laboratory", is_dated=True),
        Query("vitals", resources.Observation, "&category=vital-signs", is_dated=True),
        Query("social", resources.Observation, "&category=social-history"),
        Query("assessments", resources.Observation, f"&code={','.join(_ASSESSMENT_TOKENS)}"),
        Query("exams", resources.Observation, "&category=exam,survey", is_dated=True),
        Query("medications", resources.MedicationRequest),
        Query("administrations", resources.MedicationAdministration, rejection_cause=GapCause.UNAVAILABLE),
        Query("statements", resources.MedicationStatement, rejection_cause=GapCause.UNAVAILABLE),
        # A transplant or an allergy may be recorded nowhere else, so a summary still names these two.
        Query("procedures", resources.Procedure, rejection_cause=GapCause.NOT_SENT),
        Query("allergies", resources.AllergyIntolerance, rejection_cause=GapCause.NOT_SENT),
        Query("reports", resources.DiagnosticReport, f"&code={LOINC}|11523-8", is_dated=True),
        Query(
            "lab_reports",
            resources.DiagnosticReport,
            "&category=LAB",
            is_dated=True,
            rejection_cause=GapCause.UNAVAILABLE,
        ),
        Query("dispenses", resources.MedicationDispense, rejection_cause=GapCause.UNAVAILABLE),
        Query(
            "service_requests",
            resources.ServiceRequest,
            "&status=active",
            rejection_cause=GapCause.UNAVAILABLE,
        ),
    )
}
QUERIES.update(_build_standard_safety_queries())


def list_query_keys(
    prefetch_keys: Collection[PrefetchKey], queries: Mapping[str, Query] = QUERIES
) -> list[str]:
    """Return `prefetch_keys`, followed by the keys of their supplements."""
    supplement_keys = [key for key, query in queries.items() if query.supplemented_key in prefetch_keys]
    return [*prefetch_keys, *supplement_keys]


@lru_cache(maxsize=8)
def build_site_queries(terminology: Terminology) -> Mapping[str, Query]:
    """Return `QUERIES` with supplements for a site's local codes.

    Those have searches of their own, so that a server that refuses them still answers for the standard codes.
    """
    queries = dict(QUERIES)
    local_codes = terminology.local_codes
    gene_tests = {f"LOINC {code}" for code in _GENE_TEST_CODES}
    assessment_tokens = _list_local_tokens(local_codes.observations, _ASSESSMENTS)
    assessment_tokens += _list_local_tokens(local_codes.other_tests, gene_tests)
    for index, codes in enumerate(_join_tokens(assessment_tokens)):
        queries[f"local_assessments_{index + 1}"] = Query(
            "assessments",
            resources.Observation,
            f"&code={codes}",
            rejection_cause=GapCause.UNAVAILABLE,
            supplemented_key="assessments",
        )
    tokens_by_test = [_list_local_tokens(local_codes.observations, [name]) for name in SAFETY_TESTS]
    for index, codes in enumerate(_join_tokens(chain(*tokens_by_test))):
        included_tokens = set(codes.split(","))
        code_lists = (
            ",".join(token for token in tokens if token in included_tokens) for tokens in tokens_by_test
        )
        queries[f"local_safety_tests_{index + 1}"] = _build_safety_query(codes, filter(None, code_lists))
    return queries


def _list_local_tokens(table: Mapping[tuple[str, str], str], meanings: Collection[str]) -> list[str]:
    return [
        _format_token(_STANDARD_SYSTEMS.get(system, system), code)
        for (system, code), meaning in table.items()
        if meaning in meanings
    ]
