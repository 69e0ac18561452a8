"""Normalization of free-text diagnoses into statements that the diagnosis patterns can match."""

import re

from fhir_mapping.terminology.concepts import DRUGS, Icd10Equivalent

NON_ASSERTION_PATTERN = re.compile(
    r"family (history|hx)|\bfhx?\b|\b(mother|father|sister|brother|[mp]aternal)\b|susceptib|at risk"
    r"|risk (of|for)|suspected|suspicio|possible|probable|concern(ing)? for|\?|ruled? out|\br/o\b"
    r"|not excluded|screening|exam\w* for|evaluation|work-?up|cancer antigen|exposure to|referral|candidate"
    r"|awaiting|wait(ing)?.?list|pre-?transplant|(kidney|liver|organ|marrow|cell) donor|donor (of|\w+ectomy)"
    r"|verdacht|\bv\. ?a\.|ausschluss"
    r"|\bbenign\b(?! thymoma| prostatic)"
)
HISTORY_PREFIX = re.compile(r"(personal |past )?(history|hx|h/o)\b")

_TUMOUR = (
    r"(?:\w*carcinoma|carcinosarcoma|cancer|malignancy"
    r"|malignant (?:(?!carcinoid)[\w-]+ )?(?:neoplasm|tumou?r))"
)
_ORGAN = (
    r"(?:liver|hepatic|lungs?|pulmonary|brain|cerebral|bones?|bony|osseous|adrenal|pleural?|periton\w+"
    r"|lymph nodes?|nodal|in.transit)"
)
_AND = r"(?:,? and |, |/)"
_ICI = "|".join(name for key, drug in DRUGS.items() if "ici" in drug.classes for name in (key, *drug.names))
_NEGATED_PHRASE = re.compile(
    r"^(no|negative for) .*|\b(without|negative for|except|ohne|keine?|no|not(?! ruled| excluded)) [^,;]*"
    r"|\bnon[- ]?metastatic"
    rf"| with [^;]*?(?:{NON_ASSERTION_PATTERN.pattern})[^;]*"
    r"|[,(] ?(?:r/o|rule out|possible|suspected|concern for) [\w ]{0,40}(?:metasta|mets)[^;]*"
)
_GERMAN_SITES = {
    "leber": "liver",
    "hirn": "brain",
    "knochen": "bone",
    "lungen": "lung",
    "nebennieren": "adrenal",
    "hepatische": "liver",
    "zerebrale": "brain",
    "ossäre": "bone",
    "pulmonale": "lung",
}
# Applied in order. Afterwards, each metastasis site follows its own "metastatic to".
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (rf"\b(?:{_ICI}|ici)\b", "checkpoint inhibitor"),
        *((rf"\b{de}(?:n? )?metastas\w+", f" ; metastatic to {en} ; ") for de, en in _GERMAN_SITES.items()),
        (r"\b(?:axillary|regional|inguinal|satellite) (?=metastas[ei]s|mets)", "nodal "),
        (r"\b(lung|breast|colon|prostate|bladder) ca\b(?![- ]?\d)", r"\1 cancer"),
        (rf"\bsecondary (?!to )(?:\w+ ){{0,2}}{_TUMOUR} (?:of|to|in)\b", "metastatic to"),
        (rf"{_TUMOUR} of ([\w ]+), secondary\b(?! to)", r"metastatic to \1"),
        (rf"\bmetastatic {_TUMOUR} (?:of|in) (?=(?:the )?(?:liver|brain|bone))", "metastatic to "),
        (r"\bmetastatic (brain|bone) (?:cancer|tumou?r|disease)", r"metastatic to \1"),
        (r"\b(?:metasta\w+|mets) (?:to|in(?! situ))\b", "metastatic to"),
        (r"\bmetastatic (?!to )((?:(?!metastatic)[^;])+?)(?<! due) to\b", r"\1 metastatic to"),
        (rf"\b((?:{_ORGAN}{_AND}){{0,5}}{_ORGAN}) (?:metastas[ei]s|mets)\b", r" ; metastatic to \1 ; "),
    ]
]
_SITE_SEPARATOR = re.compile(
    rf"{_AND}(?=(?:the |left |right )?{_ORGAN}\b(?! (?:{_TUMOUR}|nodule|transplant)))"
)
_CLAUSE_BOUNDARY = re.compile(r" ?; | with | from ")


def split_statements(text: str) -> list[str]:
    """Return the affirmed statements about the patient in the lower-case diagnosis `text`.

    Negated phrases are removed. Text about a relative, a risk or a suspicion gives no statements.
    """
    text = _NEGATED_PHRASE.sub("", text)
    if NON_ASSERTION_PATTERN.search(text):
        return []
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    fragments = []
    for clause in _CLAUSE_BOUNDARY.split(text):
        primary_text, separator, sites_text = clause.partition("metastatic to ")
        fragments += [primary_text, *(separator + site for site in _SITE_SEPARATOR.split(sites_text))]
    return [statement.strip() for statement in fragments if statement.strip()]


def build_diagnosis_pattern(equivalent: Icd10Equivalent) -> str:
    """Return the regular expression that matches the diagnosis of `equivalent`.

    It matches the row's own pattern, or its organ as the site of a malignancy and not merely near one.
    """
    site = rf"\b(?:{equivalent.site})\b"
    word = r" (?!(?:in|to|from|after|for|invading|involving)\b)[\w,-]+"
    site_pattern = (
        rf"{site}(?:(?! (?:and|of)\b){word}(?<!,)){{0,3}} {_TUMOUR}"
        rf"|{_TUMOUR}(?: [\w-]+){{0,2}} of(?:{word}){{0,5}} {site}"
        rf"|{_TUMOUR},?(?: left| right)? {site}(?! [a-z])"
    )
    return "|".join(filter(None, [equivalent.site and site_pattern, equivalent.text]))
