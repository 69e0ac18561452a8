"""The lexer for dosage directions. Every character belongs to a token, so no word is skipped unnoticed."""

import re
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from fhir_mapping.fhir.text import normalize_text
from fhir_mapping.terminology.concepts import ANTICANCER_CLASSES, DRUG_NAMES, DRUGS

MG_PER_UNIT = {"mg": 1.0, "g": 1e3, "gm": 1e3, "ug": 1e-3, "μg": 1e-3, "mcg": 1e-3}
MG_PER_UNIT |= {"milligram": 1.0, "milligrams": 1.0, "microgram": 1e-3, "micrograms": 1e-3}
DAYS_PER_UNIT = {"h": 1 / 24, "d": 1.0, "t": 1.0, "w": 7.0, "m": 30.0}  # by initial; "t" is German "Tag"
DOSE_UNIT_PATTERN = r"(?:tab(?:let(?:ten?)?)?s?|tbl|cap(?:sule)?s?|kapseln?|pills?|stück|stk)\b(?:\(s\))?"


class TokenKind(Enum):
    MASS = auto()  # mg in one dose
    MASS_PER_KG = auto()
    STRENGTH = auto()  # mg in one tablet
    COUNT = auto()  # tablets in one dose
    BARE_NUMBER = auto()  # an amount whose unit is implied
    VOLUME = auto()
    VAGUE_AMOUNT = auto()  # a range, or a dose by body surface
    TOTAL = auto()  # the mass is that of the whole dose, and not of one tablet
    PER_DAY = auto()  # the amount is that of the whole day
    FREQUENCY = auto()  # doses per day
    TIME_OF_DAY = auto()
    CLOCK_TIME = auto()
    DURATION = auto()  # days
    DOSE_COUNT = auto()  # doses in the whole course
    ONCE = auto()  # a single dose, unless a schedule is given too
    AS_NEEDED = auto()
    INTERMITTENT = auto()  # tied to a cycle or a procedure, or not absorbed
    START = auto()
    OPEN_ENDED = auto()  # the course may outlast its stated duration
    THEN = auto()
    AND = auto()
    SEPARATOR = auto()
    PREPOSITION = auto()  # introduces free text, such as an indication
    FILLER = auto()
    UNRESOLVED = auto()  # changes the dose in a way that is not computed
    UNKNOWN = auto()


class DirectionToken(NamedTuple):
    kind: TokenKind
    text: str
    value: float = 0.0


_NUMBER_WORDS = {"one": 1, "two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8}
_NUMBER_WORDS |= {"nine": 9, "ten": 10, "twelve": 12, "fourteen": 14}
_NUMBER = r"(\d{1,5}(?:\.\d{1,4})?|\.\d{1,4})"
_MASS = rf"{_NUMBER} ?({'|'.join(MG_PER_UNIT)})\b"
_PER = r" ?(?:/|per|pro) ?"
_PERIOD = r"(h(?:ours?|rs?)?|d(?:ays?)?|tag(?:en?)?|w(?:eeks?|ks?|ochen?)?|mo(?:nths?|nat(?:en?)?)?)\b"
_DAILY = r"(?:daily|täglich|tgl\b\.?|(?:a|per|each|every|pro|am) (?:day|tag)|/ ?d(?:ay)?)"
_WEEKLY = r"(?:weekly|wöchentlich|(?:a|per|each|every|pro) (?:week|woche))"
_WEEKDAY = r"(mon|tue|wed|thu|fri|sat|sun)(?:s|rs?|days?|sdays?|nesdays?|rsdays?|urdays?)?\b"
_WEEKDAYS = rf"{_WEEKDAY}(?:[ ,/&]+(?:and )?{_WEEKDAY}){{1,6}}"  # one alone may only date a start
_TIMES = r"(\d) ?(?:x|times?|-?mal)[ -]?"
_DATE = r"(?:[a-z]{3} )?(?:\d\d?[/.]\d\d?[/.]\d{2,4}|\d{4}-\d\d-\d\d)(?: at \d\d:?\d\d)?"
_EARLIER_OFFSETS = r"(?:\d\d?(?: hours?)?,? (?:and )?){0,3}"  # "13, 7 and" before "1 hour"
_OFFSET = (
    r"(?:the )?(?:\d+ )?(?:days?|night|evening|morning|hours?|minutes) (?:before|prior to|of|after|following)"
)
_EVENT = r"(?:(?:each|every|the|iv) )?(?:chemo\w*|infusions?|treatments?|cycles?|contrast|ct|mri|scan)"
# The rest of a clause, up to any amount or next step.
_CLAUSE = rf"(?:(?!\bthen\b|[\d.]+ ?(?:mg\b|{DOSE_UNIT_PATTERN}))(?:[^.;,\n]|\.(?=\d)))*"
_SENTENCE = r"(?:(?!\bthen\b)(?:[^.;\n]|\.(?=\d)))*"

_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"[ \t\r]+", " "),
        ("×", "x"),
        ("–", "-"),
        (r"\b([bqt])\.([io])\.(d)\b\.?|\b(p)\.(r)\.(n)\b\.?|\b([apiq])\.([mvod])\b\.?", r"\1\2\3\4\5\6\7\8"),
        (r"(?<=\d) \(\d+\)", ""),  # Epic's "2 (two)"
        (r"(?<=[1-9]),(?=\d{3}\b)", ""),
        (r"(?<=\d),(?=\d{1,3}\b)", "."),
        (r"\b(?:1[- ]|an? )?half\b(?: of)?(?: a\b)?|(?<![\d/])1/2(?![\d/])(?: of)?(?: a\b)?", "0.5"),
        (r"(?<![\d/])1/4(?![\d/])", "0.25"),
        (r"\b(\d)(?: and| &)? 0\.(2?5)\b", r"\1.\2"),
        (rf"\ban? (?={DOSE_UNIT_PATTERN})|(?<=for )a (?=week|month)", "1 "),
        (r"(?<=\d )ts?(?= po\b)", "tablet"),  # a pharmacy's "TK 1 T PO QD"
        (r"\b([\d.]+) ?mg ?- ?([\d.]+) ?(?:mg)? ?- ?([\d.]+)(?: ?mg)?(?![\d.-])", r"\1-\2-\3 mg"),
        (r"\bwith or after\b|\b(?:with|after) (?:food|meals?) or\b|\bnach de[mr]\b|\bzum(?= essen)", "with"),
        (r"\bonce[ -](?=daily|weekly|a |per |each )|\beinmal ", "1 time "),
        (r"\btwice[ -]|\bzweimal ", "2 times "),
        (r"\bthrice[ -]|\bdreimal ", "3 times "),
        # The unit of "mg/day" becomes a token of its own.
        (rf"(?<=[mkc]g){_PER}(?:day|d|tag|24 ?h(?:ours|rs?)?)\b", " in total each day"),
    ]
]
# Morning, noon, evening and night, as German prescriptions count them: 1-0-0.5.
_DOSING_SCHEME = re.compile(r"(?<![\d./-])\d\d?(?:\.\d+)?(?: ?- ?\d\d?(?:\.\d+)?){2,3}(?![\d.-]*\d)( ?mg)?")


def _get_mg(match: re.Match[str]) -> float:
    return float(match[1]) * MG_PER_UNIT[match[2]]


def _get_number(match: re.Match[str]) -> float:
    return float(match[1])


def _get_days(match: re.Match[str]) -> float:
    return float(match[1] or 1) * DAYS_PER_UNIT[match[2][0]]


def _get_weekday_frequency(match: re.Match[str]) -> float:
    """Return the doses per day of a list of weekdays."""
    return len(set(re.findall(_WEEKDAY, match[0]))) / 7


# Remarks that leave the regular dose as it is. Each must begin a clause.
_REMARK = re.compile(
    r"(?:do not|don't|never|avoid|hold|call|contact|report|check|monitor|swallow|store|shake|carry|if|when)\b"
    rf"(?! needed| required| necessary){_CLAUSE}"
    rf"|(?:may|can)\b{_SENTENCE}"
    r"|(?:double|triple|(?:take )?(?:an )?(?:extra|additional))\b"
    rf"(?=[^.;]{{0,80}}\b(?:if|when|sick|ill|unwell|illness|fever|stress)\b){_SENTENCE}"
    r"|(?:taper|sig|directions|instructions):"
)
# The first pattern that matches gives the token.
_TOKEN_PATTERNS: list[tuple[TokenKind, str, float | Callable[[re.Match[str]], float]]] = [
    (TokenKind.SEPARATOR, r"[,;\n]|\.(?!\d)", 0),
    (TokenKind.FILLER, r"(?:and )?(?:then (?:stop|discontinue|off)|(?:dann|danach) absetzen)", 0),
    (TokenKind.FILLER, r"#? ?(?:0|no) refills?(?:\(s\))?|(?:r|refills?)[-: ]+0|pharmacy:[^;\n]*", 0),
    (TokenKind.FILLER, rf"(?:#|(?:disp(?:ense)?|qty|quantity)[-:# ]) ?\d+(?: ?{DOSE_UNIT_PATTERN})?", 0),
    (TokenKind.OPEN_ENDED, r"\d\d? refills?(?:\(s\))?|(?:r|refills?)[-: ]+\d\d?", 0),
    (TokenKind.OPEN_ENDED, rf"(?:starting|start date:?|from|ab|(?:first|last) dose)(?: on)? {_DATE}", 0),
    (TokenKind.OPEN_ENDED, rf"(?:until|till|bis)\b{_CLAUSE}", 0),
    (
        TokenKind.OPEN_ENDED,
        r"continu(?:e|ing|ous(?:ly)?)|thereafter|ongoing|repeat|indefinitely|long.term",
        0,
    ),
    (TokenKind.FILLER, rf"on {_DATE}", 0),
    (TokenKind.THEN, r"(?:and )?then|followed by|dann|danach", 0),
    (TokenKind.AS_NEEDED, r"prn|sos|(?:only )?(?:as|if|when) (?:needed|required|necessary)", 0),
    (TokenKind.AS_NEEDED, r"(?:bei|nach) bedarf|b\. ?bed\b\.?", 0),
    (TokenKind.INTERMITTENT, rf"{_EARLIER_OFFSETS}(?:{_OFFSET},? (?:and )?){{1,4}}{_EVENT}", 0),
    (TokenKind.INTERMITTENT, rf"(?:before|prior to) {_EVENT}", 0),
    (TokenKind.INTERMITTENT, rf"(?:on )?days? \d[\d ,&-]*(?:(?:and|to) \d+ )?(?:of|after) {_EVENT}", 0),
    (TokenKind.INTERMITTENT, r"pre-?med(?:ication|icate)?|(?:swish and )?spit|intra-?articular(?:ly)?", 0),
    (TokenKind.INTERMITTENT, rf"for \d+ days? (?:before|after|following) {_EVENT}", 0),
    (TokenKind.PER_DAY, r"in total each day|(?:in )?(?:\d )?divided(?: doses)?", 0),
    (TokenKind.FREQUENCY, rf"{_TIMES}{_DAILY}", _get_number),
    (TokenKind.FREQUENCY, rf"{_TIMES}{_WEEKLY}", lambda match: float(match[1]) / 7),
    (TokenKind.FREQUENCY, rf"(?:(?:{_DAILY} )?on |every ){_WEEKDAYS}", _get_weekday_frequency),
    (TokenKind.FREQUENCY, r"every (?:other|second) (?:day|morning)|alternate (?:days|mornings)|qod", 0.5),
    (
        TokenKind.FREQUENCY,
        rf"(?:q|every|each|alle) ?([1-9]\d?)? ?{_PERIOD}",
        lambda match: 1 / _get_days(match),
    ),
    (TokenKind.FREQUENCY, rf"{_DAILY}|od|qd", 1),
    (TokenKind.FREQUENCY, r"bid|bd", 2),
    (TokenKind.FREQUENCY, r"tid|tds", 3),
    (TokenKind.FREQUENCY, r"qid|qds", 4),
    (TokenKind.FREQUENCY, _WEEKLY, 1 / 7),
    (TokenKind.FREQUENCY, "monthly", 1 / 30),
    (TokenKind.DURATION, rf"(?:for|für|über|x) ?(\d{{1,3}}) ?{_PERIOD}(?:\(s\))?", _get_days),
    (TokenKind.MASS, r"(\d) ?x ?([\d]{1,4}(?:\.\d+)?) ?mg", lambda match: float(match[1]) * float(match[2])),
    (TokenKind.DOSE_COUNT, r"(?:for|x) ?([1-9]\d{0,2}) doses?", _get_number),
    (TokenKind.DOSE_COUNT, r"x ?1|(?:once|1[ -]time) only|einmalig", 1),
    (TokenKind.ONCE, r"once|1 ?x|1[ -]time(?: dose)?|(?:single|1) dose|stat", 0),
    (TokenKind.CLOCK_TIME, r"(?:\d\d?(?::\d\d)? ?[ap]m|\d\d?:\d\d|(?<=at )[012]\d[0-5]\d)(?: uhr)?", 0),
    (TokenKind.TIME_OF_DAY, r"mornings?|breakfast|mane|om|waking|morgens|früh(?:stück)?|q?am", 1),
    (TokenKind.TIME_OF_DAY, r"noon|midday|lunch(?:time)?|mittags", 2),
    (TokenKind.TIME_OF_DAY, "afternoons?", 3),
    (TokenKind.TIME_OF_DAY, r"evenings?|dinner|supper|abends|q?pm", 4),
    (TokenKind.TIME_OF_DAY, r"bedtime|night(?:ly)?|nocte|nachts|q?hs", 5),
    (TokenKind.VOLUME, rf"{_MASS}{_PER}[\d. ]*ml|{_NUMBER} ?(?:ml|drops?|%)", 0),
    (TokenKind.VAGUE_AMOUNT, rf"{_MASS}{_PER}m\^?2", 0),
    (
        TokenKind.VAGUE_AMOUNT,
        rf"{_NUMBER} ?(?:mg)? ?(?:-|to|or) ?{_NUMBER} ?(?:mg(?:/kg)?|{DOSE_UNIT_PATTERN})",
        0,
    ),
    (TokenKind.MASS_PER_KG, rf"{_MASS}{_PER}kg", _get_mg),
    (TokenKind.STRENGTH, rf"{_MASS}(?: oral)? {DOSE_UNIT_PATTERN}", _get_mg),
    (TokenKind.STRENGTH, rf"(?:of|à) {_MASS}", _get_mg),
    (TokenKind.MASS, _MASS, _get_mg),
    (TokenKind.COUNT, rf"{_NUMBER} ?{DOSE_UNIT_PATTERN}", _get_number),
    (TokenKind.BARE_NUMBER, rf"{_NUMBER}(?![\d./-])(?! ?{_PERIOD})", _get_number),
    (TokenKind.TOTAL, r"total(?: of)?|[=(]", 0),
    (TokenKind.START, r"start(?:ing|ed)?|begin(?:ning)?", 0),
    (TokenKind.AND, r"and|und|plus|[&+]", 0),
    (
        TokenKind.FILLER,
        r"as (?:directed|prescribed|instructed|tolerated)|per (?:os|tube|protocol)|[^\w?<>~]",
        0,
    ),
    (TokenKind.PREPOSITION, r"for|with(?: or without)?|without|after|before|due to|to (?:treat|prevent)", 0),
    (
        TokenKind.PREPOSITION,
        r"indications?|reason|dx|per(?= dr|md\b| [a-z]+olog)(?: dr\.)?|via|für|mit|wegen",
        0,
    ),
    (TokenKind.UNRESOLVED, r"(?:taper|reduc|decreas|increas|wean|titrat|adjust|alternat|doubl|tripl)\w*", 0),
    (TokenKind.UNRESOLVED, rf"\d[\w.]*(?: {_PERIOD})?", 0),
    (
        TokenKind.FILLER,
        rf"{DOSE_UNIT_PATTERN}|tak(?:e[sn]?|ing)|tk|give[ns]?|administer|inject|infuse|use|patient|pt|dose|doses|a|an|the|to|be|by"
        r"|in|at|on|of|as|each|every|mouth|oral(?:ly)?|po|ng|iv|im|sc|intravenous(?:ly)?|intramuscular(?:ly)?"
        r"|push|injection|solution|route|please|today|tomorrow|regularly|scheduled|routine|normal|print"
        r"|follow|see|package|label|directions|instructions"
        r"|maintenance|acute|historical med|e-?prescribe|einnehmen|nehmen|je|jeweils|zum|zur",
        0,
    ),
    (TokenKind.UNKNOWN, r"\w+|.", 0),
]
# A token never ends inside a word.
_COMPILED_PATTERNS = [
    (kind, re.compile(rf"(?:{pattern})(?:(?<!\w)|(?!\w))"), value) for kind, pattern, value in _TOKEN_PATTERNS
]
_MAX_DOSE = re.compile(
    rf"(?:max(?:imum)?\b|(?:not to|do not) exceed|no more than)[a-z :.]{{0,30}}{_NUMBER} ?[a-z]+"
    rf"(?: (?:in total each day|in 24 ?h[a-z]*|{_DAILY}))?"
)


def tokenize(directions: str) -> Iterator[DirectionToken]:
    """Yield the tokens of `directions`, skipping maximum doses and advice."""
    text = _normalize_directions(directions)
    offset = 0
    is_clause_start = True
    while offset < len(text):
        if text[offset] == " ":
            offset += 1
        elif remark := _MAX_DOSE.match(text, offset) or (is_clause_start and _REMARK.match(text, offset)):
            offset = remark.end()
        else:
            token = _match_token(text, offset)
            offset += len(token.text)
            is_clause_start = token.kind in (TokenKind.SEPARATOR, TokenKind.AND) or token.text in "(-"
            yield token


def _match_token(text: str, offset: int) -> DirectionToken:
    for kind, pattern, value in _COMPILED_PATTERNS:
        if match := pattern.match(text, offset):
            return DirectionToken(kind, match[0], value(match) if callable(value) else value)
    raise AssertionError("the last pattern matches any character")


def _normalize_directions(directions: str) -> str:
    """Return `directions` in lower case, with one spelling for numbers and for the name of a cancer drug."""
    text = re.sub("[a-z]{3,}", _rewrite_word, normalize_text(directions).lower())
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return _DOSING_SCHEME.sub(_rewrite_scheme, text)


def _rewrite_word(match: re.Match[str]) -> str:
    word = match[0]
    if word in DRUG_NAMES and DRUGS[DRUG_NAMES[word]].classes & ANTICANCER_CLASSES:
        return "chemotherapy"
    return str(_NUMBER_WORDS.get(word, word))


def _rewrite_scheme(scheme: re.Match[str]) -> str:
    """Return a morning-noon-evening scheme, such as "1-0-1", as a daily total."""
    amounts = [float(amount) for amount in scheme[0].removesuffix("mg").split("-")]
    if (0 not in amounts and max(amounts) > 2) or (not scheme[1] and max(amounts) > 4):
        return scheme[0]  # 6-5-4-3 is a taper, and 20-10-0 may be in mg
    return f"{sum(amounts):g} {'mg' if scheme[1] else 'tablet'} in total each day"
