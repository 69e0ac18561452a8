"""The feature names and labels of the panel's 48 analytes, and the severity classes."""

from fhir_mapping.terminology import concepts

UNIT = "pg/mL"
CLASSES = ("healthy", "non-severe", "severe")

ANALYTES = {f"panel_{code}": analyte.label for code, analyte in concepts.ANALYTES.items()}

CLASS_DESCRIPTIONS = {
    "healthy": "uninfected controls",
    "non-severe": "COVID-19 without need of oxygen",
    "severe": "COVID-19 needing oxygen",
}
