"""Computation of features at an index time. Each feature is defined once, in `data/features/`."""

from fhir_mapping.episodes.episode import Episode
from fhir_mapping.features.registry import FeatureSet, feature_set

__all__ = ["Episode", "FeatureSet", "feature_set"]
