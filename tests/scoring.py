"""A helper that scores one model as the service does."""

from functools import cache

from model_artifacts.catalog import Catalog
from model_artifacts.scoring import assess

get_shipped_catalog = cache(Catalog)


def assess_model(model, features):
    """Return the assessment of `model`. An ICU model is scored together with the death model."""
    companion_models = [get_shipped_catalog().models["covid-death"]] if model.card.role == "icu" else []
    return assess([model, *companion_models], (), features).assessments[0]
