"""Conversion of table rows to feature values, and population filtering as in the service."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fhir_mapping.tables.feature_values import to_feature_values
from immune_cds_core.values import Values
from model_artifacts.card import PopulationCriterion


def get_population_mask(criteria: Sequence[PopulationCriterion], patients: pd.DataFrame) -> NDArray[np.bool_]:
    """Return a boolean mask of the rows of `patients` that meet all `criteria`."""
    rows = to_feature_values(patients, {criterion.condition.feature for criterion in criteria})
    return np.array([all(_meets_criterion(criterion, row) for criterion in criteria) for row in rows], bool)


def _meets_criterion(criterion: PopulationCriterion, patient: Values) -> bool:
    """Return whether `patient` meets `criterion`; an unknown result passes if it has an assumption."""
    is_met = criterion.condition.evaluate(patient)
    return criterion.assumption is not None if is_met is None else is_met
