"""Matching of test names to observation concepts, for results with no recognized code."""

import re
from functools import cache
from typing import Literal, NamedTuple

import msgspec

from fhir_mapping.datafiles import load_toml
from fhir_mapping.fhir.resources import CodeableConcept
from fhir_mapping.terminology import units
from fhir_mapping.terminology.concepts import OBSERVATIONS

_PROPERTIES = {
    "amount": ("mass/volume", "moles/volume"),
    "activity": ("enzymatic activity/volume",),
    "count": ("#/volume",),
    "units": ("units/volume",),
    "pressure": ("partial pressure",),
    "fraction": ("volume fraction", "pure volume fraction", "pure number fraction", ""),
    "none": ("",),
}
# A method may follow the specimen. A challenge ("--2 hours post dose") makes another test.
_LONG_NAME = re.compile(
    r"(?P<component>[^[]+?)(?: \[(?P<property>[^]]+)\])?(?: corrected for nucleated erythrocytes)?"
    r"(?: adjusted to patient's actual temperature)? (?:in|of) (?P<specimen>.+?)"
    r"(?: adjusted to patient's actual temperature| by (?!.*--).+)?"
)
_BLOOD = re.compile(
    r"serum( or plasma)?|serum, plasma or blood|(platelet poor )?plasma"
    r"|((arterial|(mixed )?venous|capillary) )?blood"
)
_SPECIMENS = {"serum", "plasma", "blood", "ser", "plas", "bld", "serpl", "arterial", "venous", "capillary"}
_CELL_FREE = re.compile(r"\b(serum|plasma|ser|plas|serpl)\b")
_FILLER_PHRASE = re.compile(r"platelet.(poor|rich)|enzyme activity")
_FILLER = re.compile(
    r"in|of|or|by|total|level|measurement|estimation|count|concentration|whole|abs|absolute|auto(mated)?"
    r"|manual|calc(ulated)?|poct?|specimen|sample|observable|entity|procedure|activity|mass|substance"
    r"|high|sensitivity|percent(age)?|relative|pct"
)
# A word that indicates another specimen, or another test whose name contains a concept's name.
_OTHER_TEST_WORD = re.compile(
    r"\b(urin\w*|ur|u|ua|csf|\w*spinal|fluids?|fld|ascit\w+|pleural|periton\w+|pericard\w+|synovial|joint"
    r"|dialysate|stool|f[ae]+cal|sweat|semen|saliva|sputum|gastric|marrow|cord|drain|hpf|lpf|dipstick|strip"
    r"|ratio|index|clearance|excretion|e?gfr|filtration|iso\w+|fraction|bone|\w*direct|\w*conjugated|free"
    r"|a1c?|a2|f|s|glyc\w+|fetal|mean|mc[hv]c?|corpuscular|distribution|width|morphology|smear|esterase|casts?"
    r"|nucleated|immature|atypical|reactive lymph\w*|variant|bands?|giant|large|clump\w*|sedimentation|folate"
    r"|antibod\w+|ab|receptor|globulin|electrophoresis|s?pep|elp|estimate|function|aggregation|cd\d+|micro\w*|pre|saturation"
    r"|reticul\w+|ret|ddu|vitamin|intake|diet\w*|dose|transfus\w+|chloride|phosphate|breath|tidal"
    r"|panel|mb|conj|delta|hydroxide|hypersegmented|fragments?|inclusions?|other|corrected for albumin)\b"
)
_PERCENT = re.compile(r"%|\b(percent(age)?|relative|pct)\b")
_MAX_NAME_WORDS = 8  # a longer text is a question or a comment


class NameMatch(NamedTuple):
    concept: str
    is_certain: bool  # False if the name only resembles that of the test


class _LabTestDefinition(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    component: tuple[str, ...]
    property: Literal["amount", "activity", "count", "units", "pressure", "fraction", "none"]
    names: tuple[str, ...] = ()
    resembles: tuple[str, ...] = ()
    any_fluid: bool = False
    arterial: bool = False
    whole_blood: bool = False
    percent: str | None = None


class _OtherSites(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    concepts: frozenset[str]
    loinc: frozenset[str]
    pattern: str


class _Lookalikes(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    unless: str
    other_sites: _OtherSites
    patterns: dict[str, str]


@cache
def _load_lookalikes() -> _Lookalikes:
    return load_toml("lookalikes.toml", _Lookalikes)


@cache
def _compile_lookalike_patterns() -> tuple[re.Pattern[str], dict[str, re.Pattern[str]]]:
    """Return the pattern that rules out a lookalike, and the pattern of each concept."""
    table = _load_lookalikes()
    exclusion_pattern = re.compile(f"{table.unless}|{table.other_sites.pattern}")
    return exclusion_pattern, {name: re.compile(pattern) for name, pattern in table.patterns.items()}


@cache
def _load_lab_tests() -> dict[str, _LabTestDefinition]:
    return load_toml("lab_names.toml", dict[str, _LabTestDefinition])


def find_by_long_name(text: str) -> str | None:
    """Return the concept with the component, property and specimen of a LOINC long common name."""
    if not (match := _LONG_NAME.fullmatch(text.lower())) or not _BLOOD.fullmatch(match["specimen"]):
        return None
    name = _build_component_index().get((match["component"], match["property"] or ""))
    return name if name and _accepts_specimen(_load_lab_tests()[name], match["specimen"]) else None


def is_other_body_site(name: str, code: CodeableConcept) -> bool:
    """Return whether `code` measures the vital sign `name` outside the systemic arteries.

    The pulmonary artery is an example.
    """
    sites = _load_lookalikes().other_sites
    if name not in sites.concepts:
        return False
    return bool(code.codes & sites.loinc or re.search(sites.pattern, code.normalized_text))


def has_known_component(long_name: str) -> bool:
    """Return whether the LOINC `long_name` starts with the component of a listed test."""
    return any(
        re.match(rf"{re.escape(component)}\b", long_name.lower()) for component, _ in _build_component_index()
    )


def find_by_name(texts: list[str], specimen: str, unit: str) -> NameMatch | None:
    """Return the laboratory test that `texts` name, or None.

    The match is certain only if the name, `specimen` and `unit` all agree. All arguments must be in lower
    case.
    """
    if not (match := _match_texts(texts, specimen, unit)):
        return None
    concept = OBSERVATIONS[match.concept]
    if units.get_conversion_factor(unit, concept.unit or "", concept.molar_mass):
        return match
    # A name that is only similar, with a unit that measures something else, is another test.
    return None if units.is_known_unit(unit) and not match.is_certain else match._replace(is_certain=False)


def find_lookalike(texts: list[str], unit: str) -> NameMatch | None:
    """Return an uncertain match to a vital sign, score or qualitative test that `texts` resemble.

    A name alone is never sufficient to use such a result.
    """
    normalized_texts = [
        " ".join(words) for words in map(_split_words, texts) if len(words) <= 2 * _MAX_NAME_WORDS
    ]
    exclusion_pattern, patterns = _compile_lookalike_patterns()
    if any(map(exclusion_pattern.search, normalized_texts)):
        return None
    for name, pattern in patterns.items():
        if any(map(pattern.search, normalized_texts)):
            expected_unit = OBSERVATIONS[name].unit
            has_incompatible_unit = (
                expected_unit
                and units.is_known_unit(unit)
                and not units.get_conversion_factor(unit, expected_unit, OBSERVATIONS[name].molar_mass)
            )
            return None if has_incompatible_unit else NameMatch(name, False)
    return None


def _match_texts(texts: list[str], specimen: str, unit: str) -> NameMatch | None:
    if long_names := [text for text in texts if "] in " in text or "] of " in text]:
        name = find_by_long_name(long_names[0])
        return NameMatch(name, True) if name and not _OTHER_TEST_WORD.search(specimen) else None
    combined_text = " ; ".join([*texts, specimen])
    unit_denominator = unit.removeprefix("u/").rpartition("/")[2]
    if _OTHER_TEST_WORD.search(combined_text) or _OTHER_TEST_WORD.search(unit_denominator):
        return None
    matches = [match for text in texts if (match := _match_text(text, combined_text))]
    if not matches:
        return None
    name, is_exact = max(matches, key=lambda match: match.is_certain)
    test = _load_lab_tests()[name]
    if _PERCENT.search(f"{combined_text} {unit}") and test.property != "fraction":
        # A percentage of albumin or of monocytes is not a listed test.
        return NameMatch(test.percent, is_exact) if test.percent else None
    names_blood = not _SPECIMENS.isdisjoint(_split_words(combined_text))
    is_blood_specimen = names_blood or not (test.any_fluid or specimen)
    is_certain = is_exact and is_blood_specimen and all(other_name == name for other_name, _ in matches)
    return NameMatch(name, is_certain)


def _match_text(text: str, specimen: str) -> NameMatch | None:
    words = _get_significant_words(text)
    if not words or len(words) > _MAX_NAME_WORDS:
        return None
    covered_words_by_test: dict[str, set[str]] = {}
    for phrase, name, is_certain in _build_name_phrases():
        if phrase <= words and _accepts_specimen(_load_lab_tests()[name], specimen):
            covered_words_by_test.setdefault(name, set()).update(phrase if is_certain else ())
    # "ALT (SGPT)" is exact, since each word belongs to one of that test's names.
    exact_names = [name for name, covered_words in covered_words_by_test.items() if covered_words == words]
    if exact_names:
        return NameMatch(exact_names[-1], True)
    # A name of one or two letters, such as K, is too ambiguous for even an uncertain match.
    similar_names = (
        name
        for name, covered_words in covered_words_by_test.items()
        if not 0 < len("".join(covered_words)) < 3
    )
    return next((NameMatch(name, False) for name in similar_names), None)


def _accepts_specimen(test: _LabTestDefinition, specimen: str) -> bool:
    if test.whole_blood and _CELL_FREE.search(specimen):
        return False
    return not test.arterial or "arterial" in specimen


def _split_words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text)


def _get_significant_words(text: str) -> frozenset[str]:
    """Return the words of `text`, without specimen names and filler words."""
    words = _split_words(_FILLER_PHRASE.sub("", text))
    return frozenset(word for word in words if word not in _SPECIMENS and not _FILLER.fullmatch(word))


@cache
def _build_component_index() -> dict[tuple[str, str], str]:
    """Return the test names by LOINC component and property."""
    return {
        (component.lower(), loinc_property): name
        for name, test in _load_lab_tests().items()
        for component in test.component
        for loinc_property in _PROPERTIES[test.property]
    }


@cache
def _build_name_phrases() -> list[tuple[frozenset[str], str, bool]]:
    """Return (significant words, test name, whether a match is certain) for each listed name."""
    return [
        (_get_significant_words(text.lower()), name, text not in test.resembles)
        for name, test in _load_lab_tests().items()
        for text in (*test.component, *test.names, *test.resembles)
    ]
