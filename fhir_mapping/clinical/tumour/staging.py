"""Tumour staging, from diagnoses and staging Observations."""

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta

from msgspec import Struct
from msgspec.structs import replace

from fhir_mapping.chart.gaps import build_gap
from fhir_mapping.chart.observations import get_value_text
from fhir_mapping.chart.query_result import QueryResult
from fhir_mapping.chart.records import CodedResult, Diagnosis
from fhir_mapping.chart.view import ChartView
from fhir_mapping.fhir.resources import CodeableConcept
from fhir_mapping.fhir.times import MIN_DATETIME
from fhir_mapping.terminology.concepts import DIAGNOSES
from fhir_mapping.terminology.diagnosis_text import split_statements
from fhir_mapping.terminology.lookup import MAX_TEXT_LENGTH
from immune_cds_core.values import FeatureValue, Gap, GapCause, Gaps, Known, build_feature, merge_gaps

STAGE_NUMERALS = ("0", "I", "II", "III", "IV")

_STAGE_BY_CODE = {
    **dict.fromkeys(["424132000", "67811000119102", "258215001", "13104003"], 1),
    **dict.fromkeys(["425048006", "67821000119109", "258219007", "60333009"], 2),
    **dict.fromkeys(["422968005", "67831000119107", "258224005", "50283003"], 3),
    **dict.fromkeys(["423121009", "67841000119103", "258228008", "2640006"], 4),
    "extensive": 4,  # of small-cell lung cancer; its other stage, limited, is any of I to III
}
_NUMERAL_REGEX = r"(?P<stage>iv|i{1,3}|[0-4])(?P<sub>[a-d]\d?)?(?:e|s)?\b"
# After FIGO, a digit may be a grade.
_NAMED_STAGE_PATTERN = re.compile(
    rf"\b(?:(?:stage|stadium):? *|(?:figo|uicc|ajcc):? *(?=i)){_NUMERAL_REGEX}"
    r"|\b(?P<extensive>extensive.stage|e[sd].sclc)"
)
_NON_CANCER_REGEX = r"(?:ckd|kidney disease|ulcer|pressure injury|copd|gold|fibrosis|lymphedema)"
_NON_CANCER_STAGE_PATTERN = re.compile(
    rf"\b{_NON_CANCER_REGEX},? stage:? *\w+|\bstage \w+ (?:chronic |pressure )?{_NON_CANCER_REGEX}"
)
_ALTERNATIVE_STAGE_PATTERN = re.compile(
    rf" ?(?:/|-|–|or|vs\.?|versus) ?(?:stage )?{_NUMERAL_REGEX}(?![/.-]?\d)"
)
_RESTAGED_PATTERN = re.compile(r"\b(?:now|currently|progressed to) (?=stage|extensive)")
_BARE_STAGE_PATTERN = re.compile(rf"(?:^|; |: ?)[cp]?{_NUMERAL_REGEX}")
_STAGE_BY_TOKEN = {
    "0": 0,
    "1": 1,
    "2": 2,
    "3": 3,
    "4": 4,
    "i": 1,
    "ii": 2,
    "iii": 3,
    "iv": 4,
} | _STAGE_BY_CODE
_M1_PATTERN = re.compile(r"(?<![a-z])[cp]?m1")
_TNM_M1_PATTERN = re.compile(r"(?:\b|n[0-3x][a-c]?)[cp]?m1[a-d]?\b")
_NON_METASTATIC_PATTERN = re.compile(
    r"(?:\b|n[0-3x][a-c]?)[cp]?m0\b|\b[ycp]{0,2}t[0-4][a-d]?,? ?[ycp]{0,2}n[0-3](?![a-c]?,? ?[cp]?m[1x])"
    r"|\b(?:early|limited).stage|\bl[sd].sclc|^limited$|\blocali[sz]ed"
    r"|locally.advanced(?! ?(?:or|and|/) ?metasta)"
    r"|\bnon.?metastatic|\b(?:no|without) (?:evidence of )?(?:distant )?metasta|\bbclc[ -](?:stage )?[0ab]\b"
)
_ADVANCED_PATTERN = re.compile(
    r"(?<!locally )(?<!locally-)\badvanced\b|\b(unresectable|inoperable|incurable)\b"
)
_RECURRENT_PATTERN = re.compile(r"\b(recurrent|recurrence|relapsed?)\b")
# These words do not describe the tumour's course, as in "lung cancer with recurrent pleural effusion".
_UNRELATED_COURSE_PATTERN = re.compile(
    r"recurrence (score|risk)|\bnon.?recurrent"
    r"|\b(with|and|causing) (recurrent|progressive) (?!disease|metasta)"
)
_PROGRESSION_PATTERN = re.compile(r"\b(advanced|unresectable|inoperable|incurable|progress(ive|ion|ed))\b")
# Records this soon after a stage belong to the same work-up, and do not supersede it.
_STAGING_PERIOD = timedelta(days=183)


class StagingRecords(Struct, frozen=True):
    """The records that determine one tumour's stage."""

    primaries: Sequence[Diagnosis]
    metastases: Sequence[Diagnosis]
    stage_groups: QueryResult[CodedResult]
    m_categories: QueryResult[CodedResult]


def compute_stage_features(view: ChartView, staging: StagingRecords, gaps: Gaps) -> dict[str, FeatureValue]:
    """Return the features `stage`, `substage` and `advanced_disease`.

    `advanced_disease` is dated by the first record of stage IV. After a recurrence or a progression, the
    earlier stage is only a lower bound.
    """
    stated_stages = sorted(
        _iter_stated_stages(view, staging),
        key=lambda candidate: (candidate.time or MIN_DATETIME, candidate.source),
    )
    metastatic_stages = [Known.from_record(4.0, diagnosis, note="IV") for diagnosis in staging.metastases]
    stage = _get_latest_stage(stated_stages, metastatic_stages, view.index_time)
    stage = stage or _find_non_metastatic_bound(staging)
    if stage and stage.value == 4:
        gaps = ()  # no missing record could give a higher stage
    else:
        answers = staging.stage_groups + staging.m_categories
        gaps = merge_gaps([gaps, answers.drop_not_exported_gaps().gaps, _iter_unnamed_gaps(answers.records)])
    matching_stages = [
        candidate
        for candidate in (*metastatic_stages, *stated_stages)
        if stage and not stage.comparator and candidate.value == stage.value
    ]
    substage = next(
        (candidate for candidate in reversed(matching_stages) if candidate.note not in STAGE_NUMERALS),
        matching_stages[0] if matching_stages else None,
    )
    if stage and stage.value == 4:
        first_record = min(matching_stages, key=lambda candidate: candidate.time or view.index_time)
        advanced_disease: Known | None = replace(first_record, value=1.0, note=None)
    elif stage:
        advanced_disease = replace(stage, value=0.0, comparator=None, note=None)
    else:
        advanced_disease = _find_advanced_disease_text(staging.primaries)
    if stage and stage.value != 4 and (progressions := _find_progressions(view, staging, stage)):
        stage = None if stage.comparator else replace(stage, comparator=">=")
        advanced_disease = _find_advanced_disease_text(
            diagnosis
            for diagnosis in progressions
            if not _NON_METASTATIC_PATTERN.search(diagnosis.concept.normalized_text)
        )
    return {
        "stage": build_feature(stage and replace(stage, note=None), gaps),
        "substage": build_feature(substage and replace(substage, value=substage.note or "", note=None), gaps),
        "advanced_disease": build_feature(
            advanced_disease, () if advanced_disease and advanced_disease.value else gaps
        ),
    }


def is_recurrence(diagnosis: Diagnosis, index_time: datetime) -> bool:
    """Return whether the status or the text of `diagnosis` says that the cancer has recurred."""
    if diagnosis.clinical_status in ("recurrence", "relapse"):
        return True
    return not diagnosis.is_resolved(index_time) and _is_stated(_RECURRENT_PATTERN, diagnosis)


def _is_stated(pattern: re.Pattern[str], diagnosis: Diagnosis) -> bool:
    """Return whether the text of `diagnosis` matches `pattern` outside any negation or suspicion."""
    text = _UNRELATED_COURSE_PATTERN.sub("", diagnosis.concept.normalized_text[:MAX_TEXT_LENGTH])
    return bool(pattern.search(text)) and any(map(pattern.search, split_statements(text)))


def _find_advanced_disease_text(diagnoses: Iterable[Diagnosis]) -> Known | None:
    for diagnosis in diagnoses:
        if _ADVANCED_PATTERN.search(diagnosis.concept.normalized_text):
            return Known.from_record(1.0, diagnosis)
    return None


def _iter_unnamed_gaps(answers: Iterable[CodedResult]) -> Iterator[Gap]:
    """Yield a gap for each of `answers` that has no text, and only SNOMED CT codes that we do not know."""
    cause = GapCause.UNRECOGNISED_CODE
    detail = "its code has no name"
    for answer in answers:
        if answer.text or not answer.codes or not answer.codes.isdisjoint(_STAGE_BY_CODE):
            continue
        if all(code.isdecimal() and len(code) > 5 for code in answer.codes):
            yield build_gap("assessments", cause, detail, "stage_group", answer.time, answer.source)


def _find_progressions(view: ChartView, staging: StagingRecords, stage: Known) -> list[Diagnosis]:
    """Return the diagnoses that show the tumour to have recurred or grown since `stage` was recorded."""
    staged_time = stage.time or MIN_DATETIME
    onset = min(
        (diagnosis.time or view.index_time for diagnosis in staging.primaries), default=view.index_time
    )

    def is_later(diagnosis: Diagnosis) -> bool:
        return bool(stage.time and diagnosis.time and diagnosis.time - stage.time > _STAGING_PERIOD)

    def is_unstaged_recurrence(diagnosis: Diagnosis) -> bool:
        # A diagnosis keeps its onset when its status changes, so only a later record dates a recurrence.
        is_restaged = diagnosis.time is not None and onset < diagnosis.time <= staged_time
        return not is_restaged and is_recurrence(diagnosis, view.index_time)

    def is_unstaged_growth(diagnosis: Diagnosis) -> bool:
        has_stage = (
            _NAMED_STAGE_PATTERN.search(diagnosis.concept.normalized_text) or diagnosis.source == stage.source
        )
        return is_later(diagnosis) and not has_stage and _is_stated(_PROGRESSION_PATTERN, diagnosis)

    primaries = [
        diagnosis
        for diagnosis in staging.primaries
        if is_unstaged_recurrence(diagnosis) or is_unstaged_growth(diagnosis)
    ]
    nodal_metastases = view.get_diagnoses_by_icd10(("C77",)).records if float(stage.value) < 3 else ()
    return [*primaries, *filter(is_later, nodal_metastases)]


def _get_latest_stage(
    stated_stages: list[Known], metastatic_stages: list[Known], index_time: datetime
) -> Known | None:
    """Return the stage that was reached last.

    Each stage is dated by its first record, because old stages are copied forward.
    """
    first_by_stage = {stage.value: stage for stage in reversed(stated_stages)}
    timed_stages = [(stage.time or MIN_DATETIME, stage) for stage in first_by_stage.values()]
    timed_stages += [(stage.time or index_time, stage) for stage in metastatic_stages]
    if not timed_stages:
        return None
    return max(timed_stages, key=lambda entry: (entry[0], entry[1].value, entry[1].source))[1]


def _find_non_metastatic_bound(staging: StagingRecords) -> Known | None:
    """Return the stage "<= 3" if a record says M0, "early stage" or similar.

    Such text gives no stage, but does say that the disease is not advanced.
    """
    record_texts: list[tuple[Diagnosis | CodedResult, str]] = [
        (diagnosis, diagnosis.concept.normalized_text) for diagnosis in staging.primaries
    ]
    record_texts += [
        (diagnosis, _join_text_and_codes(get_value_text(detail), detail.codes))
        for diagnosis in staging.primaries
        for detail in diagnosis.details
    ]
    record_texts += [
        (answer, _join_text_and_codes(answer.text, answer.codes))
        for answer in (staging.stage_groups + staging.m_categories).records
    ]
    for record, text in record_texts:
        if _NON_METASTATIC_PATTERN.search(text):
            return Known.from_record(3.0, record, "<=")
    return None


def _join_text_and_codes(text: str, codes: Iterable[str]) -> str:
    return " ; ".join(filter(None, [text, *sorted(codes)])).lower()


def _iter_stated_stages(view: ChartView, staging: StagingRecords) -> Iterator[Known]:
    """Yield each recorded stage, with its full form, such as IIIB, as the note."""
    record_stages: list[tuple[Diagnosis | CodedResult, tuple[int, str] | None]] = []
    for diagnosis in staging.primaries:
        text = diagnosis.concept.normalized_text
        record_stages.append((diagnosis, _parse_stage(diagnosis.concept.codes, text, allow_bare=False)))
        record_stages += [
            (diagnosis, _parse_stage(detail.codes, get_value_text(detail), allow_bare=True))
            for detail in diagnosis.details
        ]
        details = (_join_text_and_codes(get_value_text(detail), detail.codes) for detail in diagnosis.details)
        if _has_metastasis_text(view, text) or any(map(_TNM_M1_PATTERN.search, (text, *details))):
            record_stages.append((diagnosis, (4, "")))
    for answer in staging.stage_groups.records:
        stage = _parse_stage(answer.codes, answer.text, allow_bare=True)
        if _TNM_M1_PATTERN.search(answer.text) and not (stage and stage[0] == 4):
            stage = (4, "")
        record_stages.append((answer, stage))
    record_stages += [
        (answer, (4, ""))
        for answer in staging.m_categories.records
        if _M1_PATTERN.search(_join_text_and_codes(answer.text, answer.codes))
    ]
    for record, stage in record_stages:
        if stage:
            number, substage = stage
            yield Known.from_record(float(number), record, note=STAGE_NUMERALS[number] + substage.upper())


def _has_metastasis_text(view: ChartView, text: str) -> bool:
    """Return whether `text` describes a metastasis.

    A primary tumour's code omits this: "lung cancer metastatic to brain" is coded only as C34.
    """
    text_codes = view.chart.terminology.find_icd10_codes(CodeableConcept(text=text)) if "met" in text else ()
    return any(code.startswith(DIAGNOSES.groups["metastases"]) for code in text_codes)


def _parse_stage(codes: Iterable[str], text: str, allow_bare: bool) -> tuple[int, str] | None:
    """Return the stage number and substage in `codes` or `text`, or None.

    `allow_bare` accepts "IIIB" without the word "stage", for a field that contains only a stage.
    """
    match = _NAMED_STAGE_PATTERN.search(_RESTAGED_PATTERN.split(_NON_CANCER_STAGE_PATTERN.sub("", text))[-1])
    if not match and allow_bare:
        match = _BARE_STAGE_PATTERN.search(" ; ".join([text, *sorted(codes)]).lower())
    text_stage = (_STAGE_BY_TOKEN[match["stage"] or "extensive"], match["sub"] or "") if match else None
    alternative = match and _ALTERNATIVE_STAGE_PATTERN.match(match.string, match.end())
    if text_stage and alternative and _STAGE_BY_TOKEN[alternative["stage"]] > text_stage[0]:
        text_stage = None  # "III or IV" is ambiguous
    coded_stage = max((_STAGE_BY_CODE[code] for code in codes if code in _STAGE_BY_CODE), default=None)
    if coded_stage is None or (text_stage and text_stage[0] == coded_stage):
        return text_stage
    return coded_stage, ""
