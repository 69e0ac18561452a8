"""The generator of fhir_mapping/data/generated, from the open tables that docs/vocabulary.md lists.

python -m scripts.generate_vocabulary SOURCES
"""

import csv
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import click

from fhir_mapping.datafiles import DATA_DIRECTORY, load_toml
from fhir_mapping.terminology import lab_names
from fhir_mapping.terminology.concepts import DRUG_COLUMNS, ObservationConcept

# EMA's groups do not tell cytotoxic drugs from targeted ones, so the name's stem or data/drugs/ must.
CLASSES_BY_EMA_GROUP = {
    "immunosuppressant": "immunosuppressant",
    "endocrine": "hormonal",
    "systemic corticosteroid": "corticosteroid",
    "therapeutic radiopharmaceutical": "radiopharmaceutical",
}
TARGETED_STEM = re.compile(r"(ib|mab|limus|clax|stat|fusp)(_|$)")
# Any other ingredient is known by its first word, which leaves off salts and the payloads of conjugates.
INGREDIENT_ALIASES = {
    "arsenic trioxide": "arsenic_trioxide",
    "chlormethine": "mechlorethamine",
    "dimethyl fumarate": "dimethyl_fumarate",
    "hydroxycarbamide": "hydroxyurea",
    "leuprorelin": "leuprolide",
    "lutetium (177lu) oxodotreotide": "lutetium_dotatate",
    "lutetium (177lu) vipivotide tetraxetan": "vipivotide",
    "samarium [153sm] lexidronam pentasodium": "lexidronam",
    "trastuzumab deruxtecan": "trastuzumab_deruxtecan",
    "trastuzumab emtansine": "trastuzumab_emtansine",
}
# These only support another ingredient, or label or image a tumour.
AUXILIARY_INGREDIENTS = {"cedazuridine", "gimeracil", "oteracil", "tipiracil", "lutetium", "5-aminolevulinic"}
# These are listed in a class whose effect they lack.
MISCLASSIFIED_INGREDIENTS = {
    "anagrelide",
    "apremilast",
    "pirfenidone",
    "teprotumumab",
    "aldosterone",
    "desoxycorticosterone",
    "fludrocortisone",
    "rimexolone",
}
EXCLUDED_INGREDIENTS = AUXILIARY_INGREDIENTS | MISCLASSIFIED_INGREDIENTS
# The hierarchies that a diagnosis, procedure, body site, result or drug is coded in.
SNOMED_NAME_PATTERN = re.compile(
    r"(.+?)(?:, no (?:subtype|International Classification of Diseases for Oncology subtype))?"
    r" \((?:disorder|finding|situation|event|procedure|regime/therapy|morphologic abnormality|body structure"
    r"|observable entity|qualifier value|tumor staging|substance|(?:medicinal )?product(?: form)?"
    r"|clinical drug|physical object|person|environment|navigational concept)\)"
)

type Row = Sequence[str]


def read_source_table(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def normalize_ingredient(name: str) -> str:
    return INGREDIENT_ALIASES.get(name) or name.split()[0]


def build_drug_rows(source_directory: Path) -> Iterator[Row]:
    columns_by_drug: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for product in read_source_table(source_directory / "drugs_ema.csv"):
        if product["eu_status"] != "Authorised":
            continue
        brand = product["brand"].split()[0].lower()
        for name in map(normalize_ingredient, product["ingredient"].split("|")):
            stem_class = "targeted" if TARGETED_STEM.search(name) else ""
            columns_by_drug[name]["classes"].add(CLASSES_BY_EMA_GROUP.get(product["group"], stem_class))
            # A generic is sold under its ingredient's name and its maker's.
            columns_by_drug[name]["names"].add("" if brand in product["ingredient"] else brand)
    for row in read_source_table(source_directory / "rxnorm_ingredients_ohdsi.csv"):
        name = normalize_ingredient(row["ingredient"])
        columns_by_drug[name]["rxnorm"].add(row["rxcui"])
        if "CORTICOSTEROIDS" in row["concept_sets"]:
            columns_by_drug[name]["classes"].add("corticosteroid")
    for name in columns_by_drug.keys() - EXCLUDED_INGREDIENTS:
        yield [name, *(" ".join(sorted(columns_by_drug[name][column] - {""})) for column in DRUG_COLUMNS[1:])]


def build_study_drug_rows(source_directory: Path) -> Iterator[Row]:
    """Return a row for each single-word NCIt name, since a longer name may not be a drug's."""
    names = (row["name"].lower() for row in read_source_table(source_directory / "drugs_ncit.csv"))
    return ([name] for name in names if name.isalpha())


def build_loinc_rows(source_directory: Path) -> Iterator[Row]:
    """Return a row of concept, code and long common name for each relevant LOINC code.

    The concept is empty for a code that shares a test's name but has another specimen or property.
    """
    concepts = load_toml("observations.toml", dict[str, ObservationConcept])
    concepts_by_code = {code: name for name, concept in concepts.items() for code in concept.loinc}
    rows_by_code = {}
    for row in read_source_table(source_directory / "loinc_labs.csv"):
        if lab_names.has_known_component(name := row["long_common_name"]):
            concept = lab_names.find_by_long_name(name) or concepts_by_code.get(row["loinc"], "")
            rows_by_code[row["loinc"]] = concept, name
    for row in read_source_table(source_directory / "missing-codes.csv"):
        if row["system"] == "LOINC":
            concept = row["our concept"]
            name = row["display"]
            if lab_names.has_known_component(name) and lab_names.find_by_long_name(name) != concept:
                raise click.ClickException(f"{row['code']} has the wrong property or specimen for {concept}.")
            rows_by_code[row["code"]] = concept, name
    return ([concept, code, name] for code, (concept, name) in rows_by_code.items())


def build_snomed_rows(source_directory: Path) -> Iterator[Row]:
    for row in read_source_table(source_directory / "snomed_gps_2020.csv"):
        if match := SNOMED_NAME_PATTERN.fullmatch(row["name"]):
            yield row["code"], match[1]


def build_icdo3_rows(source_directory: Path) -> Iterator[Row]:
    rows = read_source_table(source_directory / "icdo3_morphology_ncit.csv")
    return ((row["icdo3"], row["ncit_name"]) for row in rows)


def write_table(path: Path, header: Row, rows: Iterable[Row]) -> None:
    sorted_rows = sorted(set(map(tuple, rows)))
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *sorted_rows])
    click.echo(f"{path.name}: {len(sorted_rows):,} rows")


@click.command()
@click.argument(
    "source_directory", metavar="SOURCES", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option(
    "--out",
    "output_directory",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=DATA_DIRECTORY / "generated",
)
def main(source_directory: Path, output_directory: Path) -> None:
    """Write the generated tables, from the folder of source tables."""
    write_table(output_directory / "drugs.csv", DRUG_COLUMNS, build_drug_rows(source_directory))
    write_table(output_directory / "study_drugs.csv", ["name"], build_study_drug_rows(source_directory))
    write_table(
        output_directory / "loinc.csv",
        ["concept", "code", "long_common_name"],
        build_loinc_rows(source_directory),
    )
    write_table(output_directory / "snomed.csv", ["code", "name"], build_snomed_rows(source_directory))
    write_table(output_directory / "icdo3.csv", ["code", "name"], build_icdo3_rows(source_directory))


if __name__ == "__main__":
    main()
