"""Dose calculation from a drug's structured dosage fields and free-text directions.

Structured fields take precedence over the directions. A conflict marks the dose as uncertain.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from math import isclose
from typing import NamedTuple

from fhir_mapping.chart.direction_tokens import DAYS_PER_UNIT, DOSE_UNIT_PATTERN, MG_PER_UNIT, TokenKind
from fhir_mapping.chart.directions import DosageStep, Intake, parse_directions
from fhir_mapping.chart.directions import Dose as Dose
from fhir_mapping.chart.drugs import get_dosages
from fhir_mapping.chart.records import DrugUse
from fhir_mapping.fhir.resources import Dosage, MedicationRequest, Quantity, Timing
from fhir_mapping.fhir.text import normalize_text
from fhir_mapping.fhir.times import MAX_DATETIME, MIN_DATETIME, parse_end_time, parse_start_time
from fhir_mapping.terminology.concepts import DRUGS

MAX_DAILY_MG = 1e5
MAX_START_DELAY_DAYS = 7  # a course may begin this long after its order
MIN_REFILLED_DAYS = 28  # a course of this length is often refilled
DOSE_PACK_DAYS = 14  # no taper pack lasts longer

_COUNTABLE_UNIT = re.compile(rf"\{{?(?:{DOSE_UNIT_PATTERN}|each|ea)?\}}?|1")
_PERIOD_UNIT = re.compile(r"h|hours?|d|days?|wk|weeks?|mo|months?")
_DOSE_FORM = re.compile(rf"{DOSE_UNIT_PATTERN}|vial|injection|solution")
_DOSE_PACK = re.compile(r"dose ?pa[ck]|dospak|dexpak|taperdex")
_STEROID_NAMES = frozenset(
    name for key, drug in DRUGS.items() if "corticosteroid" in drug.classes for name in (key, *drug.names)
)


class _Phase(NamedTuple):
    """A part of a course with one daily dose. Either field is None where it is not stated."""

    dose: Dose | None
    days: float | None
    is_end_uncertain: bool = False


class _Product(NamedTuple):
    """The dose information parsed from a drug's name."""

    strength: float | None  # mg in one tablet
    dose: Dose | None  # in a name that gives no form, such as "prednisone 20 mg"
    dose_by_weight: Dose | None
    directions: str  # a name that also gives a schedule
    name_words: frozenset[str]


def get_single_dose(use: DrugUse) -> Dose | None:
    """Return one dose, by weight where the record gives it both ways."""
    product = _parse_product(use)
    doses = []
    for dosage in get_dosages(use.resource) or (Dosage(),):
        intake = parse_directions(dosage.text).steps[0].merged_intake
        doses.append(_get_field_dose(dosage, product) or _get_text_dose(intake, dosage, product))
        doses += (Dose(mg, is_per_kg=True) for mg in intake.get_values(TokenKind.MASS_PER_KG))
    return max(filter(None, [*doses, product.dose_by_weight]), key=lambda dose: dose.is_per_kg, default=None)


def get_daily_dose(use: DrugUse, index_time: datetime) -> Dose | None:
    """Return the mean daily dose at `index_time`, or None if it is not stated.

    An irregular or finished course gives 0. For a taper, the phase that covers `index_time` is used, or the
    highest dose if the phases cannot be dated.
    """
    product = _parse_product(use)
    all_dosages = get_dosages(use.resource) or (Dosage(),)
    current_dosages = [dosage for dosage in all_dosages if _is_in_bounds(dosage, index_time)]
    if not current_dosages:
        return Dose(0.0)
    if len(all_dosages) > 1:
        phases = _join_dosages(current_dosages, product)
    else:
        phases = _build_phases(current_dosages[0], product)
    if use.time:
        phases = _select_phases(phases, use, (index_time - use.time).days)
    return _get_highest_dose(phases)


def is_within_course(use: DrugUse, index_time: datetime) -> bool:
    """Return whether the directions or the supply state a duration that covers `index_time`."""
    product = _parse_product(use)
    phases = (phase for dosage in get_dosages(use.resource) for phase in _build_phases(dosage, product))
    days = max(sum(phase.days or 0 for phase in phases), _get_supply(use)[0] or 0)
    return use.time is not None and days > 0 and (index_time - use.time).days < days


def get_dosing_times(use: DrugUse) -> frozenset[str | float]:
    """Return the times of day that a prescription names, in a form that serves only to compare two."""
    times: set[str | float] = set()
    for dosage in get_dosages(use.resource):
        intake = parse_directions(dosage.text).steps[0].merged_intake
        times.update(dosage.timing.repeat.when, dosage.timing.repeat.time_of_day)
        times.update(intake.get_values(TokenKind.TIME_OF_DAY), re.findall(r"\d-\d-\d", dosage.text))
        times.update(token.text for token in intake.tokens if token.kind is TokenKind.CLOCK_TIME)
    return frozenset(times)


def _parse_product(use: DrugUse) -> _Product:
    text = use.concept.normalized_text
    intakes_by_name = {name: parse_directions(name).steps[0].merged_intake for name in text.split(" ; ")}
    merged_intake = Intake(tuple(token for intake in intakes_by_name.values() for token in intake.tokens))
    masses = {*merged_intake.get_values(TokenKind.MASS), *merged_intake.get_values(TokenKind.STRENGTH)}
    strength = masses.pop() if len(masses) == 1 else None
    masses_per_kg = merged_intake.get_values(TokenKind.MASS_PER_KG)
    dose_by_weight = Dose(masses_per_kg[0], is_per_kg=True) if masses_per_kg else None
    scheduled_names = (
        name for name, intake in intakes_by_name.items() if intake.has_schedule or _is_single_dose(intake)
    )
    return _Product(
        strength=strength,
        dose=Dose(strength) if strength and not _DOSE_FORM.search(text) else dose_by_weight,
        dose_by_weight=dose_by_weight,
        directions=next(scheduled_names, ""),
        name_words=frozenset(
            word for name in intakes_by_name for word in re.findall(r"\w+", re.split(r"\d", name)[0])
        ),
    )


def _is_single_dose(intake: Intake) -> bool:
    return intake.is_irregular or (intake.has_token(TokenKind.ONCE) and not intake.has_schedule)


def _build_phases(dosage: Dosage, product: _Product) -> list[_Phase]:
    """Return a phase for each step. They are uncertain if the patient's instruction gives another dose."""
    has_timing = (
        dosage.timing.code.codes or dosage.timing.code.normalized_text or _get_repeat_frequency(dosage.timing)
    )
    instruction = dosage.patient_instruction
    text = dosage.text or instruction or ("" if has_timing else product.directions)
    phases = _parse_phases(text, dosage, product)
    if instruction in ("", text) or not parse_directions(instruction).steps[0].merged_intake.has_amount:
        return phases
    instruction_phases = _parse_phases(instruction, dosage, product)
    instruction_dose = instruction_phases[0].dose
    has_conflict = instruction_dose is not None and not _is_same_dose(instruction_dose, phases[0].dose)
    if has_conflict and phases[0].dose is None:
        phases = instruction_phases
    return [phase._replace(dose=_mark_uncertain(phase.dose, has_conflict)) for phase in phases]


def _parse_phases(text: str, dosage: Dosage, product: _Product) -> list[_Phase]:
    directions = parse_directions(text)
    has_unknown_words = not directions.unknown_words <= product.name_words | _STEROID_NAMES
    first_step, *later_steps = directions.steps
    frequency = _get_field_frequency(dosage.timing)
    if dosage.is_as_needed or frequency == 0:
        # Directions with several steps, or "daily" beside a single dose, say more than the field does.
        # So does a regular dose with an additional one as needed.
        is_regular = _is_repeated(first_step.merged_intake) and (
            not dosage.is_as_needed or directions.mentions_as_needed
        )
        has_conflict = bool(later_steps) or is_regular
        return [_Phase(Dose(0.0, is_uncertain=has_conflict), None)]
    dose = _combine_sources(first_step, dosage, product, has_unknown_words)
    frequency = frequency or first_step.merged_intake.get_frequency()
    phases = [_Phase(dose, _get_text_days(first_step, frequency), has_unknown_words)]
    for step in later_steps:
        frequency = step.merged_intake.get_frequency() or frequency
        dose = _sum_intakes(step, Dosage(), product._replace(dose=None), frequency)
        days = _get_text_days(step, frequency)
        phases.append(_Phase(_mark_uncertain(dose, has_unknown_words), days, has_unknown_words))
    if not later_steps and (days := _get_field_days(dosage.timing, frequency)):
        text_days = phases[0].days
        is_open_ended = first_step.merged_intake.has_token(TokenKind.OPEN_ENDED)
        return [_Phase(dose, max(days, text_days or 0), is_open_ended)]
    return phases


def _is_repeated(intake: Intake) -> bool:
    return intake.has_token(TokenKind.FREQUENCY) and not intake.is_irregular


def _combine_sources(
    step: DosageStep, dosage: Dosage, product: _Product, has_unknown_words: bool
) -> Dose | None:
    """Return the daily dose by the fields, with the directions supplying what the fields lack."""
    intake = step.merged_intake
    field_dose = _get_field_dose(dosage, product)
    field_frequency = _get_field_frequency(dosage.timing)
    text_total = _sum_intakes(step, dosage, product, field_frequency)
    denies_as_needed = dosage.as_needed_boolean is False and intake.has_token(TokenKind.AS_NEEDED)
    if intake.is_irregular and text_total and not (has_unknown_words or denies_as_needed):
        return text_total
    if field_dose and field_frequency:
        total = _multiply_dose(field_dose, field_frequency)
        # A text such as "10 mg tablet" only describes the product.
        is_relevant = (
            intake.has_schedule
            or intake.has_token(TokenKind.UNRESOLVED, TokenKind.MASS)
            or _is_single_dose(intake)
        )
        return _mark_uncertain(total, is_relevant and not _is_same_dose(total, text_total))
    total = text_total
    if len(step.intakes) == 1 and step.is_resolved and not intake.has_token(TokenKind.PER_DAY):
        dose = field_dose or _get_text_dose(intake, dosage, product)
        total = _multiply_dose(dose, field_frequency or intake.get_frequency()) or text_total
    has_conflict = denies_as_needed or not _is_same_dose(total, text_total)
    return _mark_uncertain(total, has_unknown_words or has_conflict)


def _sum_intakes(step: DosageStep, dosage: Dosage, product: _Product, frequency: float | None) -> Dose | None:
    """Return the daily dose by the directions. `dosage` and `frequency` supply what they do not state."""
    if not step.is_resolved:
        return None
    doses = []
    for intake in step.intakes:
        if _is_single_dose(intake):
            continue
        dose = _get_text_dose(intake, dosage, product)
        doses.append(_multiply_dose(dose, intake.get_frequency() if intake.has_schedule else frequency))
    total = _add_doses(doses)
    # "Starting the day before chemotherapy" may be a premedication.
    return _mark_uncertain(total, bool(doses) and step.merged_intake.has_token(TokenKind.INTERMITTENT))


def _get_text_dose(intake: Intake, dosage: Dosage, product: _Product) -> Dose | None:
    if intake.has_amount and (dose := intake.get_dose(product.strength)):
        return dose
    if _has_field_dose(dosage):
        # Tablets or millilitres of unknown strength do not contradict the field.
        is_ambiguous = intake.has_token(TokenKind.MASS, TokenKind.VAGUE_AMOUNT)
        return None if is_ambiguous else _get_field_dose(dosage, product)
    return None if intake.has_amount else product.dose


def _get_text_days(step: DosageStep, frequency: float | None) -> float | None:
    intake = step.merged_intake
    if intake.has_token(TokenKind.OPEN_ENDED) or not step.is_resolved:
        return None
    days_from_count = [count / frequency for count in intake.get_values(TokenKind.DOSE_COUNT) if frequency]
    return max([*intake.get_values(TokenKind.DURATION), *days_from_count], default=None)


def _has_field_dose(dosage: Dosage) -> bool:
    return bool(dosage.dose) or any(entry.dose_quantity or entry.dose_range for entry in dosage.dose_and_rate)


def _get_field_dose(dosage: Dosage, product: _Product) -> Dose | None:
    for quantity in filter(None, (dosage.dose, *(entry.dose_quantity for entry in dosage.dose_and_rate))):
        if (value := _parse_positive(quantity.value)) is None or quantity.comparator:
            continue
        units = [normalize_text(unit).lower() for unit in (quantity.code, quantity.unit)]
        for unit in units:
            if (mass_unit := unit.removesuffix("/kg")) in MG_PER_UNIT:
                return Dose(value * MG_PER_UNIT[mass_unit], is_per_kg=mass_unit != unit)
        if product.strength and _COUNTABLE_UNIT.fullmatch(units[1] or units[0]):
            return Dose(value * product.strength)
    return None


def _get_field_frequency(timing: Timing) -> float | None:
    """Return the doses per day by `timing`: 0 for an irregular dose, and None if it does not say."""
    texts = [*timing.code.normalized_text.split(" ; "), *sorted(timing.code.codes)]
    coded_intakes = [
        directions.steps[0].merged_intake
        for directions in map(parse_directions, texts)
        if directions.steps[0].is_resolved and not directions.unknown_words
    ]
    frequency = _get_repeat_frequency(timing)
    if _parse_positive(timing.repeat.count) == 1 or any(intake.is_irregular for intake in coded_intakes):
        return 0
    if frequency is None and any(map(_is_single_dose, coded_intakes)):
        return 0
    return frequency or next(filter(None, (intake.get_frequency() for intake in coded_intakes)), None)


def _get_repeat_frequency(timing: Timing) -> float | None:
    repeat = timing.repeat
    week_fraction = len(repeat.day_of_week) / 7 or 1
    time_count = len(repeat.when or repeat.time_of_day)
    if repeat.period == "":
        return time_count * week_fraction or None
    days = _convert_to_days(Quantity(repeat.period, code=repeat.period_unit))
    dose_count = _parse_positive(repeat.frequency_max or repeat.frequency or float(time_count or 1))
    if days is None or dose_count is None:
        return None
    if days == 1:
        return max(dose_count, time_count) * week_fraction
    return dose_count / days * (max(len(repeat.day_of_week) / dose_count, 1) if days == 7 else 1)


def _get_field_days(timing: Timing, frequency: float | None) -> float | None:
    if days := _convert_to_days(timing.repeat.bounds_duration):
        return days
    count = _parse_positive(timing.repeat.count)
    return count / frequency if count and frequency else None


def _convert_to_days(duration: Quantity | None) -> float | None:
    if duration is None or (value := _parse_positive(duration.value)) is None:
        return None
    unit = (duration.code or duration.unit).lower()
    return value * DAYS_PER_UNIT[unit[0]] if _PERIOD_UNIT.fullmatch(unit) else None


def _parse_positive(value: float | str) -> float | None:
    try:
        number = float(value)
    except ValueError:
        return None
    return number if 1e-6 < number < 1e6 else None


def _join_dosages(current_dosages: Sequence[Dosage], product: _Product) -> list[_Phase]:
    """Return the phases of a prescription that has several dosages.

    Dosages with the same sequence number are concurrent. Dosages without sequence numbers are a taper if each
    has a duration.
    """
    phases = []
    for dosage in current_dosages:
        dosage_phases = _build_phases(dosage, product)
        durations = [phase.days for phase in dosage_phases]
        is_dated = bool(dosage.timing.repeat.bounds_period.start)
        days = None if None in durations or is_dated else sum(filter(None, durations))
        phases.append(_Phase(_get_highest_dose(dosage_phases), days, dosage_phases[-1].is_end_uncertain))
    if all(phase.days for phase in phases) and not any(map(_has_position, current_dosages)):
        return phases
    # Some systems number the doses of one day.
    times = [dosage.timing.repeat.when or dosage.timing.repeat.time_of_day for dosage in current_dosages]
    is_one_day = all(times) and len(set(times)) == len(times) and not any(phase.days for phase in phases)
    groups: dict[float, list[_Phase]] = defaultdict(list)
    for dosage, phase in zip(current_dosages, phases, strict=True):
        groups[0 if is_one_day else _parse_positive(dosage.sequence) or 0].append(phase)
    return [
        _Phase(
            _add_doses([phase.dose for phase in group]),
            max(phase.days or 0 for phase in group) if all(phase.days for phase in group) else None,
            any(phase.is_end_uncertain for phase in group),
        )
        for _, group in sorted(groups.items())
    ]


def _has_position(dosage: Dosage) -> bool:
    """Return whether `dosage` has a sequence number or a time of day."""
    repeat = dosage.timing.repeat
    intake = parse_directions(dosage.text).steps[0].merged_intake
    has_named_time = intake.has_token(TokenKind.TIME_OF_DAY, TokenKind.CLOCK_TIME)
    return dosage.sequence != "" or bool(repeat.when or repeat.time_of_day) or has_named_time


def _select_phases(phases: list[_Phase], use: DrugUse, day: float) -> list[_Phase]:
    """Return the phases that may apply on `day` of the course.

    The order's status is not used, because an order stays active long after its course ends.
    """
    last_phase = phases[-1]
    supply_days, has_refills = _get_supply(use)
    if len(phases) == 1 and last_phase.days is None and supply_days:
        last_phase = _Phase(last_phase.dose, supply_days)
    for index, phase in enumerate([*phases[:-1], last_phase]):
        if phase.days is None:
            return phases[index:]
        if day < phase.days:
            return [phase]
        day -= phase.days
    may_continue = (
        use.end or has_refills or day < MAX_START_DELAY_DAYS or (last_phase.days or 0) >= MIN_REFILLED_DAYS
    )
    if may_continue:
        return [last_phase]
    return [_Phase(Dose(0.0, is_uncertain=last_phase.is_end_uncertain), None)]


def _get_supply(use: DrugUse) -> tuple[float | None, bool]:
    """Return the days that one supply lasts, and whether it may be refilled."""
    days = DOSE_PACK_DAYS if _DOSE_PACK.search(use.concept.normalized_text) else None
    if not isinstance(use.resource, MedicationRequest):
        return days, False
    request = use.resource.dispense_request
    last_intakes = (
        parse_directions(dosage.text).steps[-1].merged_intake for dosage in get_dosages(use.resource)
    )
    is_open_ended = any(intake.has_token(TokenKind.OPEN_ENDED) for intake in last_intakes)
    has_refills = request.number_of_repeats_allowed not in ("", 0, "0")
    return _convert_to_days(request.expected_supply_duration) or days, has_refills or is_open_ended


def _is_in_bounds(dosage: Dosage, index_time: datetime) -> bool:
    period = dosage.timing.repeat.bounds_period
    assert index_time.tzinfo
    start = parse_start_time(period.start, index_time.tzinfo) or MIN_DATETIME
    return start <= index_time <= (parse_end_time(period.end, index_time.tzinfo) or MAX_DATETIME)


def _multiply_dose(dose: Dose | None, frequency: float | None) -> Dose | None:
    if dose is None or frequency is None or dose.mg * frequency > MAX_DAILY_MG:
        return None
    return dose._replace(mg=dose.mg * frequency)


def _add_doses(doses: Sequence[Dose | None]) -> Dose | None:
    """Return the sum of `doses`, or None if one is None or their units differ."""
    stated_doses = [dose for dose in doses if dose]
    per_kg_flags = {dose.is_per_kg for dose in stated_doses if dose.mg}
    if len(stated_doses) < len(doses) or len(per_kg_flags) > 1:
        return None
    return Dose(
        sum(dose.mg for dose in stated_doses),
        True in per_kg_flags,
        any(dose.is_uncertain for dose in stated_doses),
    )


def _get_highest_dose(phases: Sequence[_Phase]) -> Dose | None:
    stated_doses = [phase.dose for phase in phases if phase.dose]
    total = _add_doses(stated_doses)
    if not stated_doses or total is None:
        return None
    return Dose(
        max(dose.mg for dose in stated_doses),
        total.is_per_kg,
        total.is_uncertain or len(stated_doses) < len(phases),
    )


def _is_same_dose(first: Dose | None, second: Dose | None) -> bool:
    """Return whether two doses agree within 1%.

    A dose per kg cannot be compared with a dose in mg, so the two count as agreeing.
    """
    if first is None or second is None:
        return first is second
    return first.is_per_kg != second.is_per_kg or isclose(first.mg, second.mg, rel_tol=0.01)


def _mark_uncertain(dose: Dose | None, is_uncertain: bool) -> Dose | None:
    return dose._replace(is_uncertain=True) if dose and is_uncertain else dose
