"""Three-valued matching of a query's codes and phrases against a record.

A record's text may mention a drug or a procedure only as context.
"""

import re
from collections.abc import Iterable

from msgspec import Struct

from fhir_mapping.fhir.resources import CodeableConcept, Coding
from fhir_mapping.terminology.displays import add_displays
from fhir_mapping.terminology.systems import identify_standard
from immune_cds_core.caching import cache_with_size_limit

# The text after one of these words gives context, as in "Chest X-ray after lobectomy".
_CONTEXT_PATTERN = re.compile(
    r"\b(before|prior|previous|after|following|status post|s/p|history of|h/o|without|no|not|instead of"
    r"|due to|for(?! (inj|inf|sol|susp|conc|oral|i\.?v)))\b.*"
    r"|\b(pre|post)[- ](?!op)[\w-]+"
)
# A clause with one of these words does not say that its subject took place.
_NOT_PERFORMED_PATTERN = re.compile(
    r"\b(plan(s|ned|ning)?|scheduled|cancell?ed|aborted|declined|refused|deferred|postponed|consent|candidate"
    r"|consult\w*|referral|education|counsel\w*|discussion|evaluation|assessment|simulation|follow.?up"
    r"|not (done|performed|given))\b"
)
_GENERIC_TOKENS = frozenset({"disorder", "disease", "syndrome", "operation", "of", "and", "the", "on", "in"})
_SEMANTIC_TAG_PATTERN = re.compile(r" \([\w/ ]+\)$")
_STEM_LENGTH = 7
_PREFIX_SYSTEMS = ("icd9", "icd10", "atc")  # in which a code is a prefix of its subtypes' codes


class QueryCode(Struct, frozen=True):
    """A code that a query asks for, such as one in a trial file.

    `system` is a standard's name, such as snomed, or a local system's URI.
    """

    system: str
    code: str

    @property
    def display_name(self) -> str:
        """The lower-case name of a SNOMED CT concept, if it is in the bundled terminology."""
        return add_displays(CodeableConcept((Coding(self.system, self.code),))).normalized_text

    def match(self, concept: CodeableConcept) -> bool | None:
        """Return True if `concept` has this code, and None if it may have a broader or a narrower one."""
        if (is_equal := self.match_exactly(concept)) is not False:
            return is_equal
        if self.system == "snomed":
            # No SNOMED CT hierarchy is bundled, but a subtype's name often contains its parent's.
            return None if contains_name(add_displays(concept).normalized_text, self.display_name) else False
        if self.system in _PREFIX_SYSTEMS:
            is_broader = any(code and self.code.startswith(code) for code in self._get_codes(concept))
            return None if is_broader else False
        # An RxNorm product has another code than its ingredient or its brand.
        return None if self.system == "rxnorm" else False

    def match_exactly(self, concept: CodeableConcept) -> bool | None:
        """Return whether `concept` has this code, or None if it has no code in this system."""
        recorded_codes = self._get_codes(concept)
        return self.code in recorded_codes if recorded_codes else None

    def _get_codes(self, concept: CodeableConcept) -> list[str]:
        """Return the codes of `concept` in this system, cut to this code's length in a classification."""
        codes = [
            coding.code.strip()
            for coding in concept.coding
            if (identify_standard(coding.system) or coding.system) == self.system
        ]
        if self.system in _PREFIX_SYSTEMS:
            return [code.replace(".", "").upper()[: len(self.code)] for code in codes]
        return codes


@cache_with_size_limit
def extract_subject(text: str) -> str:
    """Return the parts of the lower-case `text` that say what was done or given."""
    subjects = []
    for label in text.split(" ; "):
        context = " ".join(match[0] for match in _CONTEXT_PATTERN.finditer(label) if match[1] == "not")
        clauses = _CONTEXT_PATTERN.sub("", label).split(" with ")
        if not (_NOT_PERFORMED_PATTERN.search(clauses[0]) or _NOT_PERFORMED_PATTERN.match(context)):
            subjects.append(
                " with ".join(clause for clause in clauses if not _NOT_PERFORMED_PATTERN.search(clause))
            )
    return " ; ".join(subjects)


def match_phrase(phrase: str, text: str, *, whole_word: bool = False) -> bool | None:
    """Return True if `phrase` is the subject of `text`, and None if it is context or `text` is empty."""
    if phrase not in text:
        return False if text else None
    pattern = rf"\b{re.escape(phrase)}\b" if whole_word else re.escape(phrase)
    if not re.search(pattern, text):
        return False
    phrase_has_context = extract_subject(phrase) != phrase
    return True if phrase_has_context or re.search(pattern, extract_subject(text)) else None


def contains_name(text: str, name: str) -> bool:
    """Return whether `text` has the stem of each significant word in a concept's `name`, in any order."""
    return bool(stems := _get_stems(name)) and stems <= _get_stems(text)


def match_codes_and_phrases(
    concept: CodeableConcept, codes: Iterable[QueryCode], phrases: Iterable[str]
) -> list[bool | None]:
    """Return the three-valued match of `concept` against each of `codes` and `phrases`."""
    matches = [code.match(concept) for code in codes]
    return matches + [match_phrase(phrase, add_displays(concept).normalized_text) for phrase in phrases]


@cache_with_size_limit
def _get_stems(text: str) -> frozenset[str]:
    tokens = re.findall(r"\w+", _SEMANTIC_TAG_PATTERN.sub("", text.lower()))
    return frozenset(token[:_STEM_LENGTH] for token in tokens if token not in _GENERIC_TOKENS)
