"""The observation, diagnosis, drug and procedure tables in `data/`, loaded as typed structs."""

from itertools import permutations
from typing import Literal

import msgspec

from fhir_mapping.datafiles import load_toml, read_csv_rows
from immune_cds_core.values import PrefetchKey

_SPELLINGS = {
    "α": ("a", "alpha"),
    "β": ("b", "beta"),
    "γ": ("g", "gamma"),
    "IL-": ("Interleukin ",),
    "IFN-": ("Interferon ",),
}


class _TableRow(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class ObservationConcept(_TableRow, frozen=True, eq=False):
    """A test, vital sign or score, with its codes, unit and ranges.

    Instances are compared by identity, so that they can be cache keys.
    """

    label: str
    unit: str | None = None
    prefetch_key: PrefetchKey = msgspec.field(name="part", default="labs")
    loinc: tuple[str, ...] = ()
    snomed: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    plausible: tuple[float, float] = (0, float("inf"))
    normal: tuple[float, float] | None = None
    molar_mass: float | None = None
    answers: dict[str, float] = {}  # coded answers that stand for numbers
    worse: Literal["high", "low"] = "high"  # the worse of two results at one instant, or of two grades
    si_limits: tuple[tuple[float, float], ...] = ()  # CTCAE's limits in `unit`, each with its value in mmol/L
    is_viral_load: bool = False  # any number above the detection limit is a positive result


class Analyte(_TableRow, frozen=True):
    label: str
    loinc: tuple[str, ...] = ()
    synonyms: tuple[str, ...] = ()

    @property
    def concept(self) -> ObservationConcept:
        pairs = [
            f"{first} {second}"
            for synonym in self.synonyms
            for first, second in permutations((self.label, synonym))
        ]
        names = {self.label, *self.synonyms, *pairs}
        for abbreviation, spellings in _SPELLINGS.items():
            names |= {name.replace(abbreviation, spelling) for name in names for spelling in spellings}
        return ObservationConcept(
            self.label, "pg/mL", loinc=self.loinc, names=tuple(sorted(names)), plausible=(0, 2e6)
        )


class Icd10Equivalent(_TableRow, frozen=True):
    """The ICD-9 codes, SNOMED CT codes and text patterns that map to one ICD-10 code."""

    icd9: tuple[str, ...] = ()
    snomed: tuple[str, ...] = ()
    site: str = ""
    text: str = ""


class TumourType(_TableRow, frozen=True):
    icd10: tuple[str, ...] = ()
    history: tuple[str, ...] = ()
    group: str = "other"


class DiagnosisTables(_TableRow, frozen=True):
    groups: dict[str, tuple[str, ...]]
    tumours: dict[str, TumourType]
    equivalents: dict[str, Icd10Equivalent]


class Drug(_TableRow, frozen=True):
    classes: frozenset[str]
    names: tuple[str, ...] = ()
    overrides: tuple[str, ...] = ()  # drugs that are not meant when this one is named beside them
    prednisone_equivalent: float | None = None  # mg of prednisone for each mg, by mouth or by vein
    atc: tuple[str, ...] = ()
    hcpcs: tuple[str, ...] = ()
    rxnorm: tuple[str, ...] = ()


class ProcedureKind(_TableRow, frozen=True):
    codes: tuple[str, ...] = ()
    prefixes: tuple[str, ...] = ()
    text: str = ""


class OncologyTables(_TableRow, frozen=True):
    metastasis_sites: dict[str, str]
    genes: dict[str, str]
    answers: dict[str, str]


DRUG_COLUMNS = ("name", *Drug.__struct_fields__)


def _load_drugs() -> dict[str, Drug]:
    """Return the drugs by generic name, merged from the curated and generated tables.

    A curated row, if there is one, gives the classes. Names and codes come from every row.
    """
    tables = ("drugs/immunotherapy", "drugs/chemotherapy", "drugs/targeted", "drugs/other", "generated/drugs")
    drugs: dict[str, Drug] = {}
    for table in tables:
        for name, classes, names, overrides, potency, atc, hcpcs, rxnorm in read_csv_rows(f"{table}.csv"):
            drug = drugs.get(name) or Drug(
                frozenset(classes.split()), (), tuple(overrides.split()), float(potency) if potency else None
            )
            drugs[name] = msgspec.structs.replace(
                drug,
                names=_merge_cell_values(drug.names, names),
                atc=_merge_cell_values(drug.atc, atc),
                hcpcs=_merge_cell_values(drug.hcpcs, hcpcs),
                rxnorm=_merge_cell_values(drug.rxnorm, rxnorm),
            )
    return drugs


def _merge_cell_values(values: tuple[str, ...], cell: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*values, *cell.split()))) if cell else values


def _load_observations() -> tuple[dict[str, ObservationConcept], frozenset[str]]:
    """Return the observation concepts, and the LOINC codes of other tests with the same names.

    Albumin in urine is an example of such a test.
    """
    concepts = load_toml("observations.toml", dict[str, ObservationConcept])
    other_codes = set()
    for name, code, _ in read_csv_rows("generated/loinc.csv"):
        if name:
            concepts[name] = msgspec.structs.replace(
                concepts[name], loinc=_merge_cell_values(concepts[name].loinc, code)
            )
        else:
            other_codes.add(code)
    return concepts, frozenset(other_codes)


OBSERVATIONS, OTHER_LOINC_CODES = _load_observations()
NEUROLOGY = load_toml("neurology.toml", dict[str, ObservationConcept])
OBSERVATIONS |= NEUROLOGY
ANALYTES = load_toml("analytes.toml", dict[str, Analyte])
OBSERVATIONS |= {name: analyte.concept for name, analyte in ANALYTES.items()}
ABBREVIATIONS = {"anc": "neutrophils", "alc": "lymphocytes", "plt": "platelets", "hgb": "hemoglobin"}
ABBREVIATIONS |= {"hb": "hemoglobin", "sgot": "ast", "sgpt": "alt", "kps": "karnofsky"}
DIAGNOSES = load_toml("diagnoses.toml", DiagnosisTables)
DRUGS = _load_drugs()
DRUG_NAMES = {name: generic for generic, drug in DRUGS.items() for name in drug.names}
DRUG_NAMES |= {generic: generic for generic in DRUGS}
# Each represents an unspecified member of its class, for a code that gives only the class.
CLASS_PLACEHOLDER_DRUGS = frozenset(
    {
        "other_chemotherapy",
        "targeted_therapy",
        "hormonal_therapy",
        "other_corticosteroid",
        "other_immunosuppressant",
    }
)
ANTICANCER_CLASSES = frozenset(
    {
        "chemotherapy",
        "targeted",
        "ici",
        "car_t",
        "other_immunotherapy",
        "hormonal",
        "radiopharmaceutical",
        "photodynamic",
    }
)
DRUG_CLASSES = {name: frozenset({name}) for drug in DRUGS.values() for name in drug.classes}
DRUG_CLASSES["anticancer"] = ANTICANCER_CLASSES
PROCEDURES = load_toml("procedures.toml", dict[str, ProcedureKind])
ONCOLOGY = load_toml("oncology.toml", OncologyTables)
