"""The names and RxNorm codes of drug ingredients, for a trial that gives only one of the two.

`ingredients.csv` lists concomitant drugs that protocols often name. Its brand names are model-labelled.
"""

from functools import cache

import msgspec

from fhir_mapping.datafiles import read_csv_rows
from fhir_mapping.terminology.concepts import DRUGS


class DrugIngredient(msgspec.Struct, frozen=True):
    names: tuple[str, ...]  # the generic name, then synonyms and brands, in lower case
    rxnorm: tuple[str, ...]


@cache
def _load_ingredients() -> list[DrugIngredient]:
    return [
        DrugIngredient(tuple(names.split()), tuple(code.split()))
        for code, names in read_csv_rows("ingredients.csv")
    ]


def find_ingredient_by_code(rxnorm_code: str) -> DrugIngredient | None:
    return next((ingredient for ingredient in _load_ingredients() if rxnorm_code in ingredient.rxnorm), None)


def find_ingredients_by_name(text: str) -> list[DrugIngredient]:
    """Return the ingredients whose generic name contains `text`, as valacyclovir contains acyclovir."""
    listed_drugs = [
        DrugIngredient(tuple(alias.replace("_", " ") for alias in (name, *drug.names)), drug.rxnorm)
        for name, drug in DRUGS.items()
        if name.replace("_", " ") == text
    ]
    return listed_drugs + [ingredient for ingredient in _load_ingredients() if text in ingredient.names[0]]
