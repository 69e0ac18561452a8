"""Identification of drugs by code or text, and detection of unlisted cancer drugs."""

import re
from collections.abc import Iterator
from functools import cache

from fhir_mapping.datafiles import read_csv_rows
from fhir_mapping.fhir.resources import CodeableConcept, Coding
from fhir_mapping.terminology.concepts import ANTICANCER_CLASSES, CLASS_PLACEHOLDER_DRUGS, DRUG_NAMES, DRUGS
from fhir_mapping.terminology.systems import identify_standard

# "Prednisone for nivolumab colitis" is not nivolumab, but "solution for infusion" names no purpose.
_PURPOSE = re.compile(
    r"\b(for(?! (inj|inf|sol|conc|i\.?v|intra|sub|inhal|nebul|topical|ophth|susp))"
    r"|after|before|prior to|due to)\b[^;]*"
)
_WORD = re.compile(r"[a-z]+-cel\b|\bt-(?:dxd|dm1|vec)\b|5-?fu|ipi-\d|[a-z]+|\d+")
_LOCAL_USE = re.compile(
    r"topical|\bcutaneous(?<!sub.cutaneous)|intra-?(vitreal|vesical|articular|lesional|ocular)|oph?th|inhal|nebul"
    r"|\b(cream|crm|oint(ment)?|lotion|gel|foam|paste|shampoo|spray|actuat|(intra)?nasal|otic|eyes?|ears?"
    r"|rectal|enema|supp(ository)?|mouthwash|swish|efudex|carac|valchlor|ledaga|opzelura|jelmyto|zusduri)\b"
    r"|cr[eè]me\b|salbe\b|\b(augen|ohren|nasen)|rektal"
    # A strength in percent is a cream's or an eye drop's, unless it is the diluent's.
    r"|(son[ea]?|olon[ea]?|limus|sporine?|tretinoin|trifluridine"
    r"|(?<!sodium )acetate|acetonide|valerate|propionate)"
    r" \(?[\d.]+ ?%"
    r"|/ ?0\.0[57] ?ml"  # Only the eye takes so small a volume.
)
_SYSTEMIC_USE = re.compile(
    r"\b(tab(let(ten?)?)?s?|cap(sule)?s?|oral|intravenous|iv|sub.?cutaneous|infusion|(naso)?gastric)\b"
)
# These are local although they go in the mouth, or come as a tablet or a capsule.
_LOCAL_DESPITE_FORM = re.compile(r"mouthwash|swish|paste|oral (gel|rinse)|inhal|vaginal|intravesical")
_SYSTEMIC_ONLY_CLASSES = frozenset({"chemotherapy", "targeted", "corticosteroid", "immunosuppressant"})
# The same substances are in cold remedies, local anaesthetics and pens for anaphylaxis.
_NON_VASOPRESSOR_USE = re.compile(
    r"caine|auto.?inject|epipen|\b(pen|oral|tab(let)?s?|cap(sule)?s?|syrup|intramuscular|im|racemic"
    r"|[ai]n?\w*gonists?|reuptake|receptor|irrigation)\b"
)

# German joins a salt to its drug.
_SALT = re.compile(
    r"(?<=[a-z]{7})(mofetil|natrium|(di)?(hydrogen)?phosphat|hydrochlorid|acetat|sulfat|(hydrogen)?succinat)$"
)

# The stems that the WHO's nonproprietary names give to kinds of cancer drug.
_ANTICANCER_STEM = re.compile(
    r"[a-z]{2}(tinib|anib|fenib|ciclib|parib|lisib|sertib|rasib|degib|denib|menib|zomib|bresib|toclax|madlin"
    r"|inostat|metostat|demstat|nexor|tifan|domide?|lutamide?|estrant|rozole?|tecan|dotin|tansine|limogene"
    r"|platin|taxel|rubicin|citabine?|trexed|mustine?|fosfamide?|leucel|cabtagene|repvec|fusp|traxetan"
    r"|(tu|ta|to|tuxi|tuzu|tumu|li|limu|lizu)mab|(ta|sto|pru)(tug|bart|mig))$|^tesirine$"
)
_ICI_STEM = re.compile(r"[a-z]{2}((li|limu|lizu)mab|(sto|pru)(tug|bart|mig))\b|checkpoint|\bpd-?l?1\b|ctla")
# The ATC classes that have a checkpoint inhibitor among their members.
_ICI_ATC_CLASSES = ("L01", "L01F", "L01FF", "L01FX", "L01FY", "L01XC")
_NON_CANCER_DRUG = re.compile(
    r"emtricitabine?|zalcitabine?|teprotumumab|(oma|mepo|res|benra|tep|crizan|iba|lige|dac)lizumab"
    r"|garadacimab|fostamatinib|(remi|rilza)brutinib|delgocitinib|tirbanibulin|pegaptanib"
)
_STUDY_DRUG = re.compile(
    r"investigational|\b(study|trial|research) (drug|med|agent|product)|\bblinded\b|\b(or|vs\.?) placebo"
    r"|/ ?placebo|chemotherapy(?!.(premed|induced))|(?<!allergen )immunotherapy|antineoplastic"
    r"|\bcar[- ]t\b|checkpoint inhibitor|chimeric antigen|oncolytic|bispecific|antibody.drug conjugate"
    r"|(cancer|tumou?r|neoantigen|dendritic cell) vaccine"
    # A sponsor's code. Without a hyphen it needs well-known letters, or a number too odd to be a strength.
    r"|\b(?!ndc|lot|rx|bnt162)[a-z]{2,5}\d{2,7}[1-46-9][a-z]?\b"
    r"|\b(?!peg-|ndc-|lot-|mrna-12[78]3)[a-z]{2,5}-[a-z]?\d{3,8}(?![\d.]| ?(mc?g|g|ml|meq|units?|iu)\b|[-/%])"
    # Bactrim DS 800 and Toprol XL 100 are strengths.
    r"|\b(?!(ds|xl) ?\d\d[05]\b|bnt ?162)"
    r"(abbv|amg|asp|azd|bay|bgb|bi|bms|bnt|ds|gdc|gsk|incb|jnj|loxo|ly|medi|mk|mrtx|pf|regn|rg|rmc|ro|sar"
    r"|sgn|tak|xl) ?\d{3,8}(?![\d.]| ?(mc?g|g|ml)\b)"
)
# Methotrexate is chemotherapy, except in the small weekly doses that treat arthritis and psoriasis.
_LOW_DOSE = re.compile(
    r"\b(tab(let)?s?|oral|weekly|subcutaneous|auto.?injector|pen|trexall|otrexup|rasuvo|metoject|nordimet)\b"
)
_CANCER_CODE_PREFIXES = {"atc": ("L01", "L02", "V10"), "hcpcs": ("J85", "J86", "J87", "J89", "J9")}
# These have the HCPCS prefixes above, but are not cancer drugs.
_ANTIEMETIC_CODES = ("J8501", "J8540", "J8541", "J8597", "J8650", "J8655", "J8670")
_UNCLASSIFIED_HCPCS_CODES = (
    "J3490",
    "J3590",
    "J7599",
    "J7999",
    "J8499",
    "J8999",
    "J9999",
    "C9",
    "Q20",
    "Q51",
)
_CLASSES_WITHOUT_HCPCS_CODES = frozenset(
    {"corticosteroid", "immunosuppressant", "vasopressor", "anaesthetic"}
)


def find_drugs(concept: CodeableConcept, text: str, local_drugs: set[str]) -> frozenset[str]:
    """Return the generic names of the listed drugs in the codes of `concept` or in `text`.

    `local_drugs` holds the drugs that the site's local codes map to.
    """
    text = _PURPOSE.sub("", text)
    index = _build_drug_index()
    drug_names = local_drugs.union(*(index.get(key, ()) for key in _iter_lookup_keys(concept, text)))
    drug_names -= {other for name in drug_names for other in DRUGS[name].overrides}
    if drug_names and is_local_use(text):
        drug_names = {name for name in drug_names if not DRUGS[name].classes & _SYSTEMIC_ONLY_CLASSES}
    if drug_names and (is_local_use(text) or _NON_VASOPRESSOR_USE.search(text)):
        drug_names = {name for name in drug_names if "vasopressor" not in DRUGS[name].classes}
    # A class's ATC prefix also covers its named members.
    return frozenset(drug_names - CLASS_PLACEHOLDER_DRUGS or drug_names)


def is_local_use(text: str) -> bool:
    """Return whether the lower-case `text` names a form or route that acts only locally."""
    return _LOCAL_USE.search(text) is not None and not is_systemic_use(text)


def is_systemic_use(text: str) -> bool:
    """Return whether the lower-case `text` names a systemic form or route."""
    return _SYSTEMIC_USE.search(text) is not None and not _LOCAL_DESPITE_FORM.search(text)


def resembles_anticancer(concept: CodeableConcept, text: str, identified_drugs: frozenset[str]) -> bool:
    """Return whether `concept` may contain a cancer drug that is not in `identified_drugs`.

    Return False if `identified_drugs` already includes a cancer drug.
    """
    if any(DRUGS[name].classes & ANTICANCER_CLASSES for name in identified_drugs):
        return False
    drug_text = _PURPOSE.sub("", text)
    if identified_drugs:
        may_be_high_dose = "methotrexate" in identified_drugs and not _LOW_DOSE.search(drug_text)
        return may_be_high_dose or _has_cancer_stem(drug_text)
    codes = dict(map(_normalize_coding, concept.coding))
    if not text and not (len(codes.get("atc", "")) > 2 or codes.get("hcpcs")):
        return True  # Only ATC and HCPCS codes classify a drug by their prefix.
    if is_local_use(drug_text):
        return False
    if any(_is_cancer_code(standard, code, bool(text)) for standard, code in codes.items()):
        return True
    return _has_cancer_stem(drug_text) or _STUDY_DRUG.search(drug_text) is not None


def resembles_ici(concept: CodeableConcept, text: str) -> bool:
    """Return whether a possible cancer drug may be a checkpoint inhibitor, by its name and codes."""
    drug_text = _PURPOSE.sub("", text)
    codes = (coding.code.upper() for coding in concept.coding)
    if _ICI_STEM.search(drug_text) or any(code in _ICI_ATC_CLASSES for code in codes):
        return True
    if any(map(_ANTICANCER_STEM.search, re.findall("[a-z]{6,}", drug_text))) or "chemotherapy" in drug_text:
        return False
    return _has_cancer_stem(drug_text) or _STUDY_DRUG.search(drug_text) is not None


def infer_classes_from_codes(concept: CodeableConcept) -> frozenset[str] | None:
    """Return the possible classes of an unlisted, unnamed drug, or None if any class is possible.

    Only ATC and HCPCS codes classify a drug by their prefix. The tables of other codes are incomplete.
    """
    codes = dict(map(_normalize_coding, concept.coding))
    if len(atc := codes.get("atc", "")) > 2:
        members = (drug for drug in DRUGS.values() if any(code.startswith(atc) for code in drug.atc))
        return frozenset().union(*(drug.classes for drug in members))
    if (hcpcs := codes.get("hcpcs")) and not hcpcs.startswith(_UNCLASSIFIED_HCPCS_CODES):
        return _CLASSES_WITHOUT_HCPCS_CODES
    return None


def _has_cancer_stem(text: str) -> bool:
    """Return whether an unlisted name in `text` has a cancer drug's stem or is an NCI study drug."""
    unlisted_words = (word for word in re.findall("[a-z]{6,}", text) if word not in DRUG_NAMES)
    names = (word for word in unlisted_words if not _NON_CANCER_DRUG.fullmatch(word))
    return any(_ANTICANCER_STEM.search(name) or name in _load_study_drugs() for name in names)


def _is_cancer_code(standard: str | None, code: str, has_text: bool) -> bool:
    if standard == "hcpcs" and not has_text and code.startswith(_UNCLASSIFIED_HCPCS_CODES):
        return True
    return code.startswith(_CANCER_CODE_PREFIXES.get(standard or "", ())) and code not in _ANTIEMETIC_CODES


def _normalize_coding(coding: Coding) -> tuple[str | None, str]:
    standard = identify_standard(coding.system)
    return "hcpcs" if standard == "cpt" else standard, coding.code.strip().upper()  # J-codes come under both


def _iter_lookup_keys(concept: CodeableConcept, text: str) -> Iterator[tuple[str | None, str]]:
    for standard, code in map(_normalize_coding, concept.coding):
        if standard == "atc":
            yield from ((standard, code[:length]) for length in (3, 4, 5, 7))
        else:
            yield standard, code
    previous_word = ""
    for word in _WORD.findall(text):
        # A name of two words is listed with an underscore, and a study code with nothing between its parts.
        yield from (("name", name) for name in (word, f"{previous_word}_{word}", previous_word + word))
        yield "name", _SALT.sub("", word)
        previous_word = word


@cache
def _build_drug_index() -> dict[tuple[str | None, str], set[str]]:
    index: dict[tuple[str | None, str], set[str]] = {}
    for name, drug in DRUGS.items():
        variants = _get_spelling_variants(name, *(alias for alias in drug.names if alias.endswith("ine")))
        names = (name, *drug.names, *variants)
        keys = {"name": names, "rxnorm": drug.rxnorm, "atc": drug.atc, "hcpcs": drug.hcpcs}
        for standard, codes in keys.items():
            for code in codes:
                index.setdefault((standard, code), set()).add(name)
    return index


def _get_spelling_variants(*names: str) -> list[str]:
    """Return `names` with the endings of other languages: gemcitabin, prednisona, cisplatino."""
    return [
        name.removesuffix("e") + suffix for name in names if len(name) > 7 for suffix in ("", "e", "a", "o")
    ]


@cache
def _load_study_drugs() -> frozenset[str]:
    return frozenset(name for [name] in read_csv_rows("generated/study_drugs.csv"))
