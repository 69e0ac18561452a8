"""The recording date and the clinician's coded findings in an EEG DiagnosticReport."""

import re
from collections.abc import Iterable
from datetime import tzinfo

import msgspec

from fhir_mapping.chart.chart import Chart
from fhir_mapping.chart.observations import extract_quantity
from fhir_mapping.chart.records import CodedResult
from fhir_mapping.fhir.resources import (
    EMPTY_REFERENCE,
    CodeableConcept,
    Component,
    DiagnosticReport,
    Entry,
    Observation,
)
from fhir_mapping.fhir.times import MAX_DATETIME
from fhir_mapping.terminology.concepts import OBSERVATIONS
from fhir_mapping.terminology.lookup import Terminology
from fhir_mapping.terminology.systems import identify_standard

BACKGROUND_FREQUENCY = "background_frequency"
TOP_OF_SCALE_FINDINGS = ("extreme_low_voltage", "burst_suppression")
EEG_PATTERNS = ("posterior_dominant_rhythm", "grda", "gpds", "low_voltage", *TOP_OF_SCALE_FINDINGS)

# SNOMED CT, LOINC answers and HL7 table 0136.
_PRESENT_CODES = {"52101004", "373066001", "10828004", "260373001", "LA9633-4", "LA33-6", "Y"}
_ABSENT_CODES = {"2667000", "373067005", "260385009", "260415000", "LA9634-2", "LA32-8", "N"}
_PRESENCE_BY_TEXT = {
    **dict.fromkeys(["true", "1", "yes", "present", "positive", "detected", "seen"], True),
    **dict.fromkeys(["false", "0", "no", "absent", "negative", "not detected", "not seen", "none"], False),
    # How much of the record a pattern fills, in the ACNS terms.
    **dict.fromkeys(["continuous", "abundant", "frequent", "intermittent", "occasional", "rare"], True),
}
_SEIZURE_CODES = {"91175000", "230456007"}
_SEIZURE = re.compile(r"seizure|status epilepticus|\b(ncse|ecse|e?c?sz(?=s?\b))")
_BURST_SUPPRESSION = re.compile(r"(burst[- ]suppression|suppression[- ]burst)( pattern)?")
_EARLIER_RECORDING = re.compile(
    r"\b(prior|previous|earlier|yesterday|compar|improv|resol|no longer|emerg\w+ from)", re.I
)
_FREQUENCY_RANGE = re.compile(
    r"^\s*(\d{1,2}(?:\.\d+)?)\s*(?:hz)?\s*(?:-|–|to)\s*(\d{1,2}(?:\.\d+)?)\s*hz\s*$", re.I
)
_NOT_THIS_RECORDING = re.compile(
    r"\b(rule out|r/o|risk|history|if|indication|predispos\w+|tendency|(potential|concern) for"
    r"|(evaluat|assess|monitor|referr)\w* (for|of)|to (evaluate|assess|exclude))\b|\banti-?$"
)
_PRECEDING_NEGATION = re.compile(r"\b(no|not|nor|neither|without|negative for|absence of|free of)\b")
_FOLLOWING_NEGATION = re.compile(
    r"s?\W*((were|was|are|is|activity)\s+)*(none|no\b|not\b|absent|negative|free|risk|prophyla|medic|precaut)"
)
_CLAUSE_BOUNDARY = re.compile(r"[.;\n]|\b(?:but|however|although|except)\b")
# In "No posterior rhythm, and three seizures", the negation does not cover the seizures.
# Nor does it in "no improvement in seizures", or in "not responsive during a seizure".
_NEGATION_SCOPE_END = re.compile(
    r"\b(?:and(?!/)|(?<!associated )(?<!consistent )with)\b|,(?!.*\bn?or\b)"
    r"|\b(?:in|during|despite|after|between|before|from|until|(?:correlate|change)s? (?:to|for|of)"
    r"|(?:control|cessation|resolution) of|stop|control)\b"
    r"(?!.*\b(?:n?or|evidence|suggest\w*)\b| th(?:is|e) (?:record|study|eeg))"
)
# What follows is about this recording, whatever the sentence began with.
_OBSERVATION_VERB = re.compile(
    r"(?<!not )(?<!never )(?<!has )\b(?:had|show(?:s|ed)|reveal(?:s|ed)|captured)\b"
)


class CodedEegFindings(msgspec.Struct, frozen=True):
    """The findings that a clinician coded in an EEG report, with their source resources.

    `findings` omits a finding that was not reported or is unreadable.
    """

    findings: dict[str, float]
    sources: dict[str, str]
    unreadable_findings: tuple[str, ...]

    @property
    def has_background_findings(self) -> bool:
        return bool({*self.findings, *self.unreadable_findings} - {"seizure"})


def get_recording_date(report: DiagnosticReport) -> str:
    return report.effective_date_time or report.effective_period.start or report.effective_period.end


def extract_coded_findings(
    report: DiagnosticReport, results: Iterable[Observation], terminology: Terminology, zone: tzinfo
) -> CodedEegFindings:
    """Return the findings in the conclusion of `report` and in its `results`.

    The caller must have checked that `results` belong to the report's patient.
    """
    # All results describe one recording, so their own dates and subjects are overwritten.
    normalized_results = (
        msgspec.structs.replace(
            _use_lower_bound(result),
            component=tuple(map(_use_lower_bound, result.component)),
            effective_date_time="2000",
            subject=EMPTY_REFERENCE,
            patient=EMPTY_REFERENCE,
        )
        for result in results
    )
    entries = [Entry(resource=result) for result in normalized_results]
    chart = Chart(entries, "", terminology=terminology, zone=zone)
    view = chart.get_view(MAX_DATETIME)
    findings = {}
    sources = {}
    unreadable_findings = []
    frequency_results = view.get_measurements(BACKGROUND_FREQUENCY)
    frequencies = frequency_results.records
    has_empty_value = any(
        not extract_quantity(element, OBSERVATIONS[BACKGROUND_FREQUENCY])
        for _, element in chart.results_by_concept.get(BACKGROUND_FREQUENCY, ())
    )
    # An unreadable value may be the lowest frequency, and "<4 Hz" gives no exact value.
    if (
        frequency_results.gaps
        or has_empty_value
        or any(measurement.comparator for measurement in frequencies)
    ):
        unreadable_findings.append(BACKGROUND_FREQUENCY)
    elif frequencies:
        slowest = min(frequencies, key=lambda measurement: measurement.value)
        findings[BACKGROUND_FREQUENCY] = slowest.value
        sources[BACKGROUND_FREQUENCY] = slowest.source
    for name in EEG_PATTERNS:
        pattern_results = view.get_coded_results(name)
        coded_results = pattern_results.records
        if name in TOP_OF_SCALE_FINDINGS:  # one positive result overrides any negative ones
            coded_results = tuple(filter(_is_present, coded_results)) or coded_results
        presence_values = set(map(_is_present, coded_results))
        if presence_values == {True} or (presence_values == {False} and not pattern_results.gaps):
            findings[name] = float(presence_values == {True})
            sources[name] = coded_results[0].source
        elif coded_results or pattern_results.gaps:
            unreadable_findings.append(name)
    current_text = ".".join(
        sentence for sentence in report.conclusion.split(".") if not _EARLIER_RECORDING.search(sentence)
    )
    # The conclusion is the source of what it states, so that the finding outlasts a retracted result.
    if findings.get("burst_suppression") != 0 and _is_asserted(_BURST_SUPPRESSION, current_text):
        findings["burst_suppression"] = 1.0
        sources["burst_suppression"] = report.key
    coded_results = view.get_coded_results("seizure").records
    # A count or a description of seizures is a seizure too.
    seizure_sources = [
        coded_result.source for coded_result in coded_results if _is_present(coded_result) is not False
    ]
    if _has_seizure_conclusion(report, terminology):
        seizure_sources.insert(0, report.key)
    if seizure_sources or coded_results:
        findings["seizure"] = float(bool(seizure_sources))
        sources["seizure"] = seizure_sources[0] if seizure_sources else coded_results[0].source
    return CodedEegFindings(findings, sources, tuple(unreadable_findings))


def _use_lower_bound[Result: (Observation, Component)](result: Result) -> Result:
    """Return `result` with a range value replaced by its lower bound.

    A background frequency is usually reported as a range, such as 5-6 Hz.
    """
    if range_match := _FREQUENCY_RANGE.match(result.value_string):
        return msgspec.structs.replace(result, value_string=f"{min(range_match.groups(), key=float)} Hz")
    if result.value_range:
        return msgspec.structs.replace(result, value_quantity=result.value_range.low)
    return result


def _is_present(coded_result: CodedResult) -> bool | None:
    """Return whether `coded_result` reports its finding as present, or None if it is unclear."""
    presence_values = {
        _PRESENCE_BY_TEXT[text]
        for text in map(str.strip, coded_result.text.split(";"))
        if text in _PRESENCE_BY_TEXT
    }
    presence_values |= {
        code in _PRESENT_CODES for code in coded_result.codes & (_PRESENT_CODES | _ABSENT_CODES)
    }
    if not presence_values and _SEIZURE.search(coded_result.text):
        return _is_asserted(_SEIZURE, coded_result.text)
    return presence_values.pop() if len(presence_values) == 1 else None


def _has_seizure_conclusion(report: DiagnosticReport, terminology: Terminology) -> bool:
    def is_seizure(concept: CodeableConcept) -> bool:
        snomed_codes = {
            coding.code for coding in concept.coding if identify_standard(coding.system) == "snomed"
        }
        icd10_codes = [
            code for code in terminology.find_icd10_codes(concept) if code.startswith(("G41", "R56"))
        ]
        has_seizure_code = bool(snomed_codes & _SEIZURE_CODES or icd10_codes)
        return has_seizure_code or _is_asserted(_SEIZURE, concept.normalized_text)

    return any(map(is_seizure, report.conclusion_code)) or _is_asserted(_SEIZURE, report.conclusion)


def _is_asserted(finding: re.Pattern[str], text: str) -> bool:
    """Return whether `text` asserts `finding` about this recording, without negating it."""
    # A single line break is only the wrapping of a sentence, unless a heading, a list item or a
    # capitalised word follows.
    text = re.sub(r"(?<!\n)\r?\n(?![\r\n]|[^\n:]{0,30}:| {0,8}([-*\d]|[A-Z][a-z ]))", " ", text)
    for clause in _CLAUSE_BOUNDARY.split(text.lower()):
        for match in finding.finditer(clause):
            preceding_text = _OBSERVATION_VERB.split(clause[max(match.start() - 160, 0) : match.start()])[-1]
            negation = _PRECEDING_NEGATION.search(_NEGATION_SCOPE_END.split(preceding_text)[-1])
            if not (
                negation
                or _NOT_THIS_RECORDING.search(preceding_text)
                or _FOLLOWING_NEGATION.match(clause, match.end())
            ):
                return True
    return False
