"""Mapping of Observations to concepts: by code, or else by name, specimen and unit."""

import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import tzinfo
from itertools import chain

import msgspec
from msgspec.structs import replace

from fhir_mapping.chart.gaps import build_gap
from fhir_mapping.chart.observations import (
    NOT_DONE_PATTERN,
    ObservationResult,
    get_observation_date,
    has_value,
    is_value_missing,
)
from fhir_mapping.chart.resource_filter import FilteredResources
from fhir_mapping.chart.resource_gaps import is_eeg
from fhir_mapping.fhir.decoding import (
    build_unreadable_resource,
    decode_concept,
    decode_field,
    decode_resource,
)
from fhir_mapping.fhir.resources import (
    EMPTY_CONCEPT,
    EMPTY_REFERENCE,
    CodeableConcept,
    Component,
    DiagnosticReport,
    Observation,
    Quantity,
    Reference,
    Unreadable,
)
from fhir_mapping.fhir.text import normalize_text
from fhir_mapping.fhir.times import parse_start_time
from fhir_mapping.terminology import units
from fhir_mapping.terminology.concepts import ANALYTES, OBSERVATIONS
from fhir_mapping.terminology.lab_names import is_other_body_site
from fhir_mapping.terminology.lookup import Terminology
from fhir_mapping.terminology.polarity import parse_polarity
from immune_cds_core.values import Gap, GapCause

_BLOOD_PRESSURE = re.compile(r"(?P<systolic>\d{2,3}) ?/ ?(?P<diastolic>\d{2,3}|p|palp)(?: ?mm ?\[?hg\]?)?")
_SIMILAR_NAME_DETAIL = "a result with a similar name and no code that we know"
_COMPATIBLE_UNIT_DETAIL = "a result in its unit with a code that we cannot name"
_LAB_TESTS = {
    name: concept
    for name, concept in OBSERVATIONS.items()
    if concept.prefetch_key == "labs" and concept.unit and name not in ANALYTES
}


def has_test_like_name(code: CodeableConcept, terminology: Terminology) -> bool:
    """Return whether the text of `code` resembles the name of an observation concept."""
    return bool(
        terminology.find_observation_by_name(code) or terminology.find_observation_by_name(code, "arterial")
    )


def is_bare_code(code: CodeableConcept, terminology: Terminology) -> bool:
    """Return whether `code` has codings, but no text and no recognized code."""
    return bool(code.coding) and terminology.is_unnamed(code)


class ObservationIndex:
    """A chart's observation results, grouped by code and by concept."""

    def __init__(self, filtered_resources: FilteredResources, terminology: Terminology, zone: tzinfo) -> None:
        self.by_code: dict[CodeableConcept, list[ObservationResult]] = defaultdict(list)
        self.by_concept: dict[str, list[ObservationResult]] = {}
        self.unreadable: list[Unreadable] = []  # observations whose code cannot be decoded
        self.ambiguous_gaps: list[Gap] = []  # for results that may belong to a concept
        self._terminology = terminology
        self._zone = zone
        self._group_by_code(filtered_resources)
        for code, results in self.by_code.items():
            if concept := terminology.find_observation(code):
                self.by_concept.setdefault(concept, []).extend(results)
            elif has_test_like_name(code, terminology):
                self._match_by_name(code, results)
            elif is_bare_code(code, terminology):
                self._add_gaps_by_unit(results)
        self._split_blood_pressures()
        self._drop_other_sites()
        self._move_qualitative_troponins()

    def _split_blood_pressures(self) -> None:
        """Split a panel's own value, such as "78/44 mmHg", into systolic and diastolic results.

        A value in any other format becomes a gap.
        """
        for observation, element in self.by_concept.get("blood_pressure", ()):
            text = normalize_text(element.value_string or element.value_codeable_concept.text).lower()
            if (observation.component and element is observation) or not (text or element.value_quantity):
                continue
            match = _BLOOD_PRESSURE.fullmatch(text.strip())
            for name in ("systolic", "diastolic"):
                value = f"{match[name]} mmHg" if match else f"panel: {text}"
                self.by_concept.setdefault(name, []).append((observation, Component(value_string=value)))

    def _move_qualitative_troponins(self) -> None:
        """Move "positive" and "negative" results under a quantitative code to `troponin_test`."""
        for name in ("troponin_i", "troponin_t"):
            quantitative_results = []
            for observation, element in self.by_concept.get(name, ()):
                text = (element.value_string or element.value_codeable_concept.normalized_text).lower()
                if element.value_quantity or any(map(str.isdigit, text)) or parse_polarity(text) is None:
                    quantitative_results.append((observation, element))
                else:
                    self.by_concept.setdefault("troponin_test", []).append((observation, element))
            if name in self.by_concept:
                self.by_concept[name] = quantitative_results

    def _drop_other_sites(self) -> None:
        """Drop the components of a panel that measures another vessel, regardless of their own codes."""
        for name in ("systolic", "diastolic", "mean_pressure"):
            results = self.by_concept.get(name, [])
            panel_codes = {
                b"" + observation.code for observation, element in results if element is not observation
            }
            other_site_codes = {
                code
                for code in panel_codes
                if is_other_body_site(name, decode_concept(code) or EMPTY_CONCEPT)
            }
            if other_site_codes:
                results[:] = [result for result in results if b"" + result[0].code not in other_site_codes]

    def _group_by_code(self, filtered_resources: FilteredResources) -> None:
        by_code_json: dict[bytes, list[Observation]] = defaultdict(list)
        contained_observations = self._iter_contained_observations(filtered_resources)
        for observation in chain(filtered_resources.by_type[Observation], contained_observations):
            by_code_json[b"" + observation.code].append(observation)  # half the time of bytes()
            if observation.component:
                for component in observation.component:
                    self.by_code[component.code].append((observation, component))
        unreadable_observations = []
        for document, code_observations in by_code_json.items():
            if (code := decode_concept(document)) is None:
                unreadable_observations += code_observations
            elif code == EMPTY_CONCEPT:
                unreadable_observations += filter(has_value, code_observations)
            else:
                self.by_code[code] += zip(code_observations, code_observations, strict=True)
        self.unreadable += (
            build_unreadable_resource("Observation", msgspec.json.encode(observation), "malformed (its code)")
            for observation in unreadable_observations
        )

    def _iter_contained_observations(self, filtered_resources: FilteredResources) -> Iterator[Observation]:
        """Yield the usable Observations that are contained in DiagnosticReports, except EEG reports.

        An Observation without dates inherits those of its report. `eeg_report` reads EEG findings.
        """
        reports: list[DiagnosticReport] = filtered_resources.by_type[DiagnosticReport]
        for report in reports:
            if not report.contained or is_eeg(report.code):
                continue
            report_date = report.effective_date_time or report.effective_period.start
            for resource in map(decode_resource, report.contained):
                if isinstance(resource, Unreadable) and resource.type == "Observation":
                    self.unreadable.append(replace(resource, date=resource.date or report_date))
                elif isinstance(resource, Observation):
                    own_date = (
                        resource.effective_date_time
                        or resource.effective_instant
                        or resource.effective_period.start
                    )
                    result = replace(
                        resource,
                        id=f"{report.id}#{resource.id}",
                        effective_date_time=resource.effective_date_time if own_date else report_date,
                        issued=resource.issued or report.issued,
                    )
                    if filtered_resources.check_resource(result):
                        yield result

    def _match_by_name(self, code: CodeableConcept, results: list[ObservationResult]) -> None:
        for observation, element in results:
            specimen = (decode_field(observation.specimen, Reference) or EMPTY_REFERENCE).display
            quantity = element.value_quantity or Quantity()
            raw_units = dict.fromkeys([quantity.code or quantity.unit, quantity.unit or quantity.code])
            matches = filter(
                None, (self._terminology.find_observation_by_name(code, specimen, unit) for unit in raw_units)
            )
            if (match := max(matches, key=lambda match: match.is_certain, default=None)) is None:
                continue
            if match.is_certain:
                self.by_concept.setdefault(match.concept, []).append((observation, element))
                continue
            has_own_value = element is not observation or has_value(observation)
            is_value_expected = has_own_value or is_value_missing(match.concept, observation, element)
            if is_value_expected and not NOT_DONE_PATTERN.match(element.value_string):
                self._add_ambiguous_gap(match.concept, observation, _SIMILAR_NAME_DETAIL)

    def _add_gaps_by_unit(self, results: list[ObservationResult]) -> None:
        """Add a gap for each laboratory test whose unit is compatible with that of one of `results`.

        A result with an unrecognized code may be any test that is measured in its unit.
        """
        for observation, element in results:
            quantity = element.value_quantity
            if quantity and (unit := (quantity.code or quantity.unit)[:40]):
                for name, test in _LAB_TESTS.items():
                    if units.get_conversion_factor(unit, test.unit or "", test.molar_mass):
                        self._add_ambiguous_gap(name, observation, _COMPATIBLE_UNIT_DETAIL)

    def _add_ambiguous_gap(self, concept: str, observation: Observation, detail: str) -> None:
        time = parse_start_time(get_observation_date(observation), self._zone)
        prefetch_key = OBSERVATIONS[concept].prefetch_key
        self.ambiguous_gaps.append(
            build_gap(prefetch_key, GapCause.UNRECOGNISED_CODE, detail, concept, time, observation.key)
        )
