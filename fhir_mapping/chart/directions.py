"""The parser for dosage directions: a taper's steps, each with the intakes of one day."""

from collections.abc import Iterable, Iterator, Sequence
from math import isclose
from typing import NamedTuple

from fhir_mapping.chart.direction_tokens import DirectionToken, TokenKind, tokenize
from immune_cds_core.caching import cache_with_size_limit

MAX_DIRECTIONS_LENGTH = 1000
MAX_BARE_COUNT = 9  # a larger number with no unit may be in mg

_AMOUNTS = (TokenKind.MASS, TokenKind.MASS_PER_KG, TokenKind.STRENGTH, TokenKind.COUNT, TokenKind.BARE_NUMBER)
_AMOUNTS_OF_ANY_FORM = (*_AMOUNTS, TokenKind.VOLUME, TokenKind.VAGUE_AMOUNT)
_TIMES = (TokenKind.TIME_OF_DAY, TokenKind.CLOCK_TIME)
_FREE_TEXT_OPENERS = (TokenKind.PREPOSITION, TokenKind.AS_NEEDED, TokenKind.INTERMITTENT)
# These words change a meaning even inside an indication.
_CONTRASTS = frozenset({"but", "not", "no", "except", "unless", "otherwise", "instead", "also", "only", "or"})
_EVENING = 4
_BEDTIME = 5


class Dose(NamedTuple):
    mg: float
    is_per_kg: bool = False
    is_uncertain: bool = False  # part of the dosage was not understood, or contradicts the rest


class Intake(NamedTuple):
    """The tokens that describe one amount and when it is taken."""

    tokens: tuple[DirectionToken, ...] = ()

    def has_token(self, *kinds: TokenKind) -> bool:
        """Return whether any token has one of `kinds`."""
        return any(token.kind in kinds for token in self.tokens)

    def get_values(self, kind: TokenKind) -> list[float]:
        return [token.value for token in self.tokens if token.kind is kind]

    @property
    def has_amount(self) -> bool:
        return self.has_token(*_AMOUNTS_OF_ANY_FORM)

    @property
    def has_schedule(self) -> bool:
        return self.has_token(TokenKind.FREQUENCY, TokenKind.PER_DAY, *_TIMES)

    @property
    def is_irregular(self) -> bool:
        """Whether it is taken as needed, around a treatment, or exactly once."""
        is_course_start = self.has_token(TokenKind.START) and not self.has_token(
            TokenKind.DURATION, TokenKind.DOSE_COUNT
        )
        return (
            self.has_token(TokenKind.AS_NEEDED)
            or (self.has_token(TokenKind.INTERMITTENT) and not is_course_start)
            or self.get_values(TokenKind.DOSE_COUNT) == [1]
        )

    def get_dose(self, strength: float | None) -> Dose | None:
        """Return one dose, given the mg in a tablet. Return None if the amounts are absent or disagree."""
        counts = self.get_values(TokenKind.COUNT) + self.get_values(TokenKind.BARE_NUMBER)
        masses = self.get_values(TokenKind.MASS)
        strengths = self.get_values(TokenKind.STRENGTH)
        masses_per_kg = self.get_values(TokenKind.MASS_PER_KG)
        if any(count > MAX_BARE_COUNT for count in self.get_values(TokenKind.BARE_NUMBER)):
            return None
        if (
            self.has_token(TokenKind.VAGUE_AMOUNT)
            or max(map(len, (counts, masses, strengths, masses_per_kg))) > 1
        ):
            return None
        strength = strengths[0] if strengths else strength
        if masses and counts:
            return _reconcile_mass_and_count(
                masses[0], counts[0], strength, is_total=self.has_token(TokenKind.TOTAL)
            )
        if masses:
            return Dose(masses[0])
        if counts:
            return Dose(counts[0] * strength) if strength else None
        if masses_per_kg:
            return Dose(masses_per_kg[0], is_per_kg=True)
        return Dose(strengths[0]) if strengths else None

    def get_frequency(self) -> float | None:
        """Return the doses per day, or None if the schedule is absent or contradicts itself."""
        frequencies = set(self.get_values(TokenKind.FREQUENCY))
        if any(frequency > 1 for frequency in frequencies):
            frequencies.discard(1)  # "every 12 hours, every day"
        if len(frequencies) > 1:
            return None
        named_times = set(self.get_values(TokenKind.TIME_OF_DAY))
        if _EVENING in named_times and not self.has_token(TokenKind.AND):
            named_times.discard(_BEDTIME)  # "in the evening at bedtime"
        time_count = max(len(named_times), len(self.get_values(TokenKind.CLOCK_TIME)))
        frequency = min(frequencies, default=None)
        if self.has_token(TokenKind.PER_DAY):
            return min(frequency or 1, 1)
        if frequency is None:
            return time_count or None
        return frequency * max(time_count, 1) if frequency < 1 else max(frequency, time_count)


class DosageStep(NamedTuple):
    """One step of a taper, or the whole of other directions."""

    intakes: tuple[Intake, ...]

    @property
    def merged_intake(self) -> Intake:
        """One intake with the tokens of all `intakes`."""
        return Intake(tuple(token for intake in self.intakes for token in intake.tokens))

    @property
    def is_resolved(self) -> bool:
        """Whether the daily dose of this step can be computed.

        Several amounts are summed only if each has its own time of day.
        """
        merged_intake = self.merged_intake
        if (
            merged_intake.has_token(TokenKind.UNRESOLVED)
            or len(set(merged_intake.get_values(TokenKind.DURATION))) > 1
        ):
            return False
        return len(self.intakes) == 1 or all(intake.has_token(*_TIMES) for intake in self.intakes)


class Directions(NamedTuple):
    """Parsed dosage directions."""

    steps: tuple[DosageStep, ...]
    unknown_words: frozenset[str]
    mentions_as_needed: bool = False  # in any clause, even one about an additional dose


@cache_with_size_limit
def parse_directions(text: str) -> Directions:
    """Parse dosage directions into at least one step, each with at least one intake."""
    if len(text) > MAX_DIRECTIONS_LENGTH:
        unresolved_intake = Intake((DirectionToken(TokenKind.UNRESOLVED, ""),))
        return Directions((DosageStep((unresolved_intake,)),), frozenset({"…"}))
    groups: list[list[DirectionToken]] = [[]]
    for token in _drop_free_text(tokenize(text)):
        if token.kind is TokenKind.THEN:
            groups.append([])
        else:
            groups[-1].append(token)
    steps = tuple(map(_parse_step, groups))
    tokens = (token for step in steps for token in step.merged_intake.tokens)
    unknown_words = frozenset(token.text for token in tokens if token.kind is TokenKind.UNKNOWN)
    mentions_as_needed = any(Intake(tuple(group)).has_token(TokenKind.AS_NEEDED) for group in groups)
    return Directions(steps, unknown_words, mentions_as_needed)


def _drop_free_text(tokens: Iterable[DirectionToken]) -> Iterator[DirectionToken]:
    """Drop fillers, and the unknown words of a phrase such as "for cerebral oedema" or "with food"."""
    is_in_free_text = False
    for token in tokens:
        is_word = token.kind is TokenKind.UNKNOWN and token.text.isalpha() and token.text not in _CONTRASTS
        if token.kind is TokenKind.FILLER or (is_in_free_text and is_word):
            continue
        is_in_free_text = token.kind in _FREE_TEXT_OPENERS
        yield token


def _parse_step(tokens: Sequence[DirectionToken]) -> DosageStep:
    intakes = [Intake()]
    for clause in _split_clauses(tokens):
        previous = intakes[-1]
        if _is_additional_as_needed(clause, previous):
            continue
        if clause.has_amount and previous.has_amount and previous.has_schedule:
            intakes.append(_inherit_unit(clause, previous))
        else:
            intakes[-1] = Intake(previous.tokens + clause.tokens)
    return DosageStep(tuple(intakes))


def _split_clauses(tokens: Sequence[DirectionToken]) -> Iterator[Intake]:
    """Yield each clause with the separator that precedes it."""
    start = 0
    for index, token in enumerate(tokens):
        if token.kind in (TokenKind.SEPARATOR, TokenKind.AND):
            yield Intake(tuple(tokens[start:index]))
            start = index
    yield Intake(tuple(tokens[start:]))


def _is_additional_as_needed(clause: Intake, previous: Intake) -> bool:
    """Return whether `clause` describes an extra dose or another drug, leaving `previous` regular."""
    if not clause.has_token(TokenKind.AS_NEEDED) or not (previous.has_amount or previous.has_schedule):
        return False
    return clause.has_token(TokenKind.UNKNOWN, TokenKind.AND) or (clause.has_amount and previous.has_amount)


def _inherit_unit(clause: Intake, previous: Intake) -> Intake:
    """Return `clause` with its bare numbers as masses, if `previous` gives a mass.

    For example, the 10 in "20 mg in the morning and 10 at night" is in mg.
    """
    if (
        not previous.has_token(TokenKind.MASS)
        or previous.has_token(TokenKind.COUNT)
        or clause.has_token(TokenKind.STRENGTH)
    ):
        return clause
    tokens = (
        token._replace(kind=TokenKind.MASS) if token.kind is TokenKind.BARE_NUMBER else token
        for token in clause.tokens
    )
    return Intake(tuple(tokens))


def _reconcile_mass_and_count(
    mass: float, count: float, strength: float | None, *, is_total: bool
) -> Dose | None:
    """Return the dose of directions that give both a mass and a number of tablets."""
    if strength is None:
        return Dose(mass) if count == 1 or is_total else None  # "10 mg, 2 tablets" may be 10 mg or 20
    if isclose(mass, count * strength) or isclose(mass, strength):
        return Dose(count * strength)
    return None
