"""Classification of free-text results as positive or negative.

A result is negative only if every word in it is recognized.
"""

import re

from fhir_mapping.terminology.concepts import OBSERVATIONS, ONCOLOGY

_INDETERMINATE = re.compile(
    r"indeterm|equivocal|inconclusive|borderline|invalid|insufficient|pending|cannot|unknown|no call"
    r"|not (done|performed|tested|assessed|evalua|determined)|no (result|sample|specimen|tumou?r)"
)
_NEGATIVE = re.compile(
    r"\b(neg(ative)?|absent|false|non.?reactive|not reactive|nicht reaktiv|undetect\w+|wild.?type"
    r"|not (detected|present|found|identified)"
    r"|none detected|no (\w+ ){0,2}(mutation|variant|rearrangement|fusion|loss|instability|evidence)s?"
    r"( (detected|present))?|no (\w+ )?expression|negativ|wildtyp|nicht nach(gewiesen|weisbar))\b"
)
_POSITIVE = re.compile(
    r"\b(pos(itive?)?|present|true|reactive|reaktiv|detected|nachgewiesen|mutated|mutant)\b"
)
_HEDGE = re.compile(
    r"\b(no|not|non|never|nicht|kein\w*|without|unlikely|previous(ly)?|formerly|history|control|if)\b"
)
_EXPECTED_VALUE = re.compile(r"\b(ref(erence)?|normal|expected)( range| value| interval| result)?:[^.;]*")
# What a negative result goes on to name, a detection limit, or a position in a gene.
_NEGATED_SUBJECT = re.compile(
    r"(?:(?<=negative for )|(?<=no evidence of ))(?:(?!but\b|except\b|with\b)[\w/-]+ ?){1,6}"
    r"|< ?[\d.]+ ?(%|\w+/ml)?|\bexons? \d+(-\d+)?|\b[01]\+|\b(score|ihc) 0\b|\b0 ?%"
)
_FILLER_WORDS = """
a an and or for of in by on to the is was were are all both any this result results finding qualifier value
final test tested testing screen assay specimen sample target analysis status interpretation overall virus
viral rna dna pcr naat ihc fish ngs stain staining stains nuclear expression protein proteins gene genes
mutation mutations variant variants alteration alterations pathogenic rearrangement fusion amplification
antibody antibodies antigen ab ag tumor tumour cell cells receptor er pr estrogen progesterone normal ms type
probability mlh1 msh2 msh6 pms2
"""
_FILLERS = frozenset(_FILLER_WORDS.split()) | {
    word
    for name in (
        *ONCOLOGY.genes.values(),
        *(name for test in OBSERVATIONS.values() if not test.unit for name in (test.label, *test.names)),
    )
    for word in re.findall(r"[a-z]\w*", name.lower())
}
# A name with a digit in it, such as sars-cov-2, p16 or l858r.
_IDENTIFIER = re.compile(r"\b[a-z]+(-[a-z]+)*-?\d[\w/]*")
_STABLE = re.compile(r"\b(mss|stable|msi.?l|low|proficient|pmmr|mmr.?p|intact|retained|preserved)\b")
_UNSTABLE = re.compile(r"\b(msi.?h|high|unstable|deficient|dmmr|mmr.?d|loss|lost)\b")
_NEGATED_UNSTABLE = re.compile(r"(\bmsi.?h(igh)?|instability.high)\b(?=:? (not|neg))")
_PROTEIN = r"(mlh1|msh2|msh6|pms2)"
_NO_LOSS = re.compile(r"no loss of (nuclear )?expression( of (mmr|mismatch repair) proteins)?\.?")
_LOSS = re.compile(
    rf"loss of ((nuclear )?expression (of|for) )?{_PROTEIN}(?![^;.]*\b(not?|negative|absent)\b)"
)
_UNSTAINED = re.compile(r"absent|absence|negative(?! for)|no (\w+ )?(expression|stain)|not expressed")
_MAX_RESULT_LENGTH = 200  # A longer text is a report, which may say both.


def parse_polarity(text: str) -> bool | None:
    """Return True for a positive lower-case `text`, False for a negative one, or else None."""
    text = _EXPECTED_VALUE.sub("", text) if len(text) <= _MAX_RESULT_LENGTH else text
    if len(text) > _MAX_RESULT_LENGTH or _INDETERMINATE.search(text):
        return None
    if not _NEGATIVE.search(text):
        return True if _POSITIVE.search(text) and not _HEDGE.search(text) else None
    if _POSITIVE.search(_NEGATIVE.sub("", text)):
        return None
    return False if _is_fully_recognized(text, _NEGATIVE) else None


def _is_fully_recognized(text: str, *phrases: re.Pattern[str]) -> bool:
    """Return whether `text` contains only `phrases`, filler words and test names."""
    for phrase in (_NEGATED_SUBJECT, *phrases, _IDENTIFIER):
        text = phrase.sub(" ", text)
    return set(re.findall(r"\w+|[?+>]", text)) <= _FILLERS


def parse_instability(text: str, *, is_protein_test: bool) -> bool | None:
    """Return whether `text` reports MSI-high or mismatch repair deficiency, or None if unclear.

    If `is_protein_test`, "positive" is ambiguous, because it may mean that the proteins are expressed.
    """
    if len(text) > _MAX_RESULT_LENGTH or _INDETERMINATE.search(text):
        return None
    if is_protein_test and _NO_LOSS.fullmatch(text):
        return False
    if is_protein_test and _LOSS.match(text):
        return True  # whichever others are intact
    if _NEGATIVE.search(text) and not is_protein_test:
        return False if _is_fully_recognized(text, _NEGATED_UNSTABLE, _NEGATIVE, _STABLE) else None
    is_stable = bool(_STABLE.search(text))
    is_unstable = bool(_UNSTABLE.search(_NEGATIVE.sub("", text)))
    if is_unstable and _NEGATIVE.search(text):
        return None  # "Loss of MLH1: not detected"
    if is_stable and is_protein_test and _UNSTAINED.search(text):
        return None  # "MLH1 absent, MSH2 intact"
    if is_stable != is_unstable:
        if is_unstable:
            return True
        return False if _is_fully_recognized(text, _NEGATIVE, _STABLE) else None
    return None if is_stable or is_protein_test else parse_polarity(text)
