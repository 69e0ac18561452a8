"""`immune-cds terms`: the names that a trial file or a code map may use."""

from collections.abc import Iterator
from typing import NamedTuple

import click

from cds_service.errors import InvalidRequestError
from fhir_mapping.terminology.concepts import (
    ABBREVIATIONS,
    CLASS_PLACEHOLDER_DRUGS,
    DIAGNOSES,
    DRUG_CLASSES,
    DRUGS,
    OBSERVATIONS,
    PROCEDURES,
)
from fhir_mapping.terminology.histology import load_histologies
from fhir_mapping.terminology.lookup import normalize_name
from fhir_mapping.terminology.typos import suggest_correction


class _Term(NamedTuple):
    category: str
    name: str
    description: str = ""
    synonyms: tuple[str, ...] = ()
    codes: tuple[str, ...] = ()  # searched but not printed

    def matches_query(self, query: str) -> bool:
        texts = (self.name, self.description, *self.synonyms)
        keys = map(normalize_name, (self.category, *self.codes))
        return any(query in normalize_name(text) for text in texts) or query in keys


def _iter_terms() -> Iterator[_Term]:
    from fhir_mapping.clinical.calculations import DERIVATIONS

    for name, concept in OBSERVATIONS.items():
        description = f"{concept.label}, in {concept.unit}" if concept.unit else concept.label
        abbreviations = tuple(text for text, concept_name in ABBREVIATIONS.items() if concept_name == name)
        codes = (*concept.loinc, *concept.snomed, *concept.names)
        yield _Term("observation", name, description, abbreviations, codes)
    for name, derivation in DERIVATIONS.items():
        if name not in OBSERVATIONS:
            yield _Term("observation", name, f"{derivation.label}, in {derivation.unit}, for a trial file")
    for name, prefixes in DIAGNOSES.groups.items():
        yield _Term("condition", name, f"ICD-10 {' '.join(prefixes)}")
    for name, tumour in DIAGNOSES.tumours.items():
        yield _Term("tumour", name, f"ICD-10 {' '.join(tumour.icd10)}" if tumour.icd10 else "")
    yield from (_Term("histology", name) for name in load_histologies())
    yield from (_Term("procedure", name, codes=procedure.codes) for name, procedure in PROCEDURES.items())
    yield _Term("procedure", "chest_radiotherapy", "for a trial file, in place of chest")
    for name, classes in sorted(DRUG_CLASSES.items()):
        yield _Term("class", name, "" if classes == {name} else ", ".join(sorted(classes)))
    for name, drug in sorted(DRUGS.items()):
        if name not in CLASS_PLACEHOLDER_DRUGS:
            codes = (*drug.rxnorm, *drug.atc, *drug.hcpcs)
            yield _Term("drug", name, ", ".join(sorted(drug.classes)), drug.names, codes)


@click.command()
@click.argument("word", required=False, default="")
def terms(word: str) -> None:
    """List the names that a trial file or a code map may use.

    WORD keeps those that contain it. It may also be a brand, a code, a class of drugs, or a kind of name
    such as observation.
    """
    all_terms = list(_iter_terms())
    query = normalize_name(word)
    matching_terms = [term for term in all_terms if term.matches_query(query)]
    if not matching_terms:
        names_by_text = {text: term.name for term in all_terms for text in (term.name, *term.synonyms)}
        correction = suggest_correction(word, names_by_text)
        hint = f" Did you mean {correction}?" if correction else ""
        raise InvalidRequestError(f"No name matches {word[:60]!r}.{hint}")
    width = max(len(term.name) for term in matching_terms)
    for term in matching_terms:
        synonyms_text = f" (also {', '.join(term.synonyms)})" if term.synonyms else ""
        click.echo(f"{term.category:<12} {term.name:<{width}}  {term.description}{synonyms_text}".rstrip())
