"""The summary of a whole export, collected during the first pass."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from msgspec import Struct, field

from fhir_mapping.bulk.manifests import (
    DELETIONS,
    MIXED_TYPES,
    OUTCOMES,
    UNTYPED_FILE_KINDS,
    Manifest,
    count_listed_resources,
    find_missing_files,
)
from fhir_mapping.bulk.search_pages import SearchPage, iter_incomplete_searches
from fhir_mapping.chart.gaps import PREFETCH_KEYS_BY_RESOURCE_TYPE, build_gap
from immune_cds_core.values import GapCause, Gaps

MAX_REPORTED_LINES = 100

# The resource types that an export is expected to contain.
EXPECTED_TYPES = tuple(
    name for name in PREFETCH_KEYS_BY_RESOURCE_TYPE if name not in ("DiagnosticReport", "ServiceRequest")
)
# These add little, so an export may omit them.
_OPTIONAL_TYPES = ("MedicationDispense", "AllergyIntolerance", "Immunization")
# Many servers have none of these, and export every treatment as an order.
_OFTEN_ABSENT_TYPES = ("MedicationAdministration", "MedicationStatement", "MedicationDispense")
# Other types that are common in exports. Losing one hides nothing that a criterion reads.
_UNUSED_TYPE_NAMES = """Appointment CarePlan CareTeam Claim ClaimResponse Communication Consent
    Coverage Device DiagnosticReport DocumentReference EpisodeOfCare ExplanationOfBenefit FamilyMemberHistory
    Goal ImagingStudy Location Media Medication Organization Practitioner
    PractitionerRole Provenance QuestionnaireResponse RelatedPerson ServiceRequest Specimen SupplyDelivery"""
UNUSED_TYPES = frozenset(_UNUSED_TYPE_NAMES.split())
_METADATA_NAMES = {"log", "error", "deleted", "operationoutcome"}


def _tokenize_file_name(name: str) -> set[str]:
    """Return the singular tokens of `name`, and each adjacent pair joined ("medicationrequest")."""
    tokens = re.findall("[a-z]+", name.lower())
    return {token.removesuffix("s") for token in (*tokens, *map("".join, pairwise(tokens)))}


def get_types_in_file_name(path: str) -> set[str]:
    """Return the expected resource types that the file name of `path` mentions."""
    tokens = _tokenize_file_name(Path(path).name)
    return {name for name in EXPECTED_TYPES if name.lower() in tokens}


def get_possible_file_types(path: str) -> set[str]:
    """Return the expected resource types that `path` may contain, judging by its name.

    A file with an uninformative name may contain any type.
    """
    tokens = _tokenize_file_name(Path(path).name) | ({Path(path).parent.name} & _METADATA_NAMES)
    irrelevant_tokens = tokens & (_METADATA_NAMES | {name.lower() for name in UNUSED_TYPES})
    return get_types_in_file_name(path) or set(() if irrelevant_tokens else EXPECTED_TYPES)


def build_data_loss_gaps(types: Iterable[str]) -> Gaps:
    return tuple(
        build_gap(prefetch_key, GapCause.INCOMPLETE, f"the export has lost some {name}")
        for name in EXPECTED_TYPES
        if name in types and name != "Patient"  # a lost Patient does not affect the other patients
        for prefetch_key in PREFETCH_KEYS_BY_RESOURCE_TYPE[name]
    )


class MalformedLine(Struct, frozen=True, order=True):
    """The location of an unusable line. `reason` never quotes the line's content."""

    file: str
    line: int
    reason: str


class ExportSummary(Struct):
    """Counts and evidence of data loss, for one span or for a whole export."""

    resource_counts: dict[str, int] = field(default_factory=Counter)
    malformed_line_count: int = 0
    malformed_lines: list[MalformedLine] = []  # the first MAX_REPORTED_LINES
    server_error_count: int = 0  # reported by the server during the export
    deletion_count: int = 0
    other_files: list[str] = []  # files that are not JSON
    empty_files: list[str] = []  # possibly failed downloads
    pages: list[SearchPage] = []  # search pages; after `finalize`, one for each incomplete search
    damaged_types: set[str] = set()  # types with a loss that may affect any patient
    manifests: list[Manifest] = []
    missing_file_kinds: list[str] = []  # the kind of each file that a manifest lists and the export lacks

    @property
    def absent_types(self) -> list[str]:
        return [
            name for name in EXPECTED_TYPES if not self.resource_counts[name] and name not in _OPTIONAL_TYPES
        ]

    @property
    def missing_resource_counts(self) -> dict[str, int]:
        """By type, the resources that the manifest counts but were not read.

        A difference that malformed lines could explain is omitted.
        """
        listed_counts = count_listed_resources(self.manifests)
        differences = {name: listed_counts[name] - self.resource_counts[name] for name in EXPECTED_TYPES}
        return {name: count for name, count in differences.items() if count > self.malformed_line_count}

    @property
    def incomplete_types(self) -> list[str]:
        lost_types = self.damaged_types.union(
            self.missing_resource_counts, *map(get_possible_file_types, self.empty_files)
        )
        if set(self.missing_file_kinds).isdisjoint(UNTYPED_FILE_KINDS):
            lost_types.update(self.missing_file_kinds)
        else:
            lost_types.update(EXPECTED_TYPES)
        lost_types.update(*(page.types or EXPECTED_TYPES for page in self.pages if not page.patient_id))
        return [name for name in EXPECTED_TYPES if name in lost_types and name != "Patient"]

    @property
    def gaps(self) -> Gaps:
        incomplete_types = self.incomplete_types
        absent_types = [
            name
            for name in EXPECTED_TYPES
            if not self.resource_counts[name] and name not in (*_OFTEN_ABSENT_TYPES, *incomplete_types)
        ]
        absent_gaps = (
            build_gap(prefetch_key, GapCause.NOT_EXPORTED, f"the export has no {resource_type}")
            for resource_type in absent_types
            for prefetch_key in PREFETCH_KEYS_BY_RESOURCE_TYPE[resource_type]
        )
        return (*absent_gaps, *build_data_loss_gaps(incomplete_types))

    @property
    def patient_gaps(self) -> dict[str, Gaps]:
        lost_types: dict[str, set[str]] = defaultdict(set)
        for page in self.pages:
            lost_types[page.patient_id].update(page.types or EXPECTED_TYPES)
        return {
            patient_id: build_data_loss_gaps(types) for patient_id, types in lost_types.items() if patient_id
        }

    def merge_span_summary(self, span_summary: ExportSummary, line_offset: int) -> None:
        for name, count in span_summary.resource_counts.items():
            self.resource_counts[name] += count
        self.malformed_line_count += span_summary.malformed_line_count
        self.server_error_count += span_summary.server_error_count
        self.deletion_count += span_summary.deletion_count
        self.empty_files += filter(get_possible_file_types, span_summary.empty_files)
        self.pages += span_summary.pages
        self.manifests += span_summary.manifests
        self.damaged_types |= span_summary.damaged_types
        renumbered_lines = (
            MalformedLine(malformed.file, malformed.line + line_offset, malformed.reason)
            for malformed in span_summary.malformed_lines
        )
        self.malformed_lines = sorted([*self.malformed_lines, *renumbered_lines])[:MAX_REPORTED_LINES]

    def get_file_kinds(self) -> set[str]:
        """Return the kinds of manifest file that the file of this span could be."""
        kinds = set(self.resource_counts)
        if kinds - {OUTCOMES, "Bundle"}:
            kinds.add(MIXED_TYPES)
        if self.deletion_count:
            kinds.add(DELETIONS)
        return kinds

    def finalize(self, file_counts: Counter[str]) -> None:
        """Compare the manifests with `file_counts`, and keep only the pages of incomplete searches."""
        self.manifests = list(dict.fromkeys(self.manifests))
        missing_kinds = find_missing_files(self.manifests, file_counts, self.resource_counts)
        self.missing_file_kinds = [
            file_kind for file_kind in missing_kinds if file_kind in (*EXPECTED_TYPES, *UNTYPED_FILE_KINDS)
        ]
        self.pages = list(iter_incomplete_searches(self.pages))
