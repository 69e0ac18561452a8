"""The paper's experiment, cross-validated with each person's samples in one fold.

`samples` has the analytes, `person` and `severity`. The imputer and the autoencoder are fitted to the
training samples only, and only real samples are tested.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.ensemble import BaggingClassifier, GradientBoostingClassifier, RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier
from xgboost.sklearn import XGBClassifier

from immune_cds_core.expressions import FeatureCondition
from immune_cds_core.progress import print_progress
from model_artifacts.rules import Rule
from training.cytokines.panel import CLASS_DESCRIPTIONS, CLASSES
from training.cytokines.severity import encode_severity
from training.cytokines.site import explanations
from training.cytokines.site.explanations import SampleExplanation
from training.cytokines.site.imputation import impute_with_mice_forest
from training.cytokines.site.vae import generate_samples
from training.evaluation.cross_validation import make_fold_indices
from training.evaluation.estimators import build_boosted_trees, build_unimputed_matrix, fit_column_transforms
from training.evaluation.metrics import Array
from training.evaluation.rule_performance import validate_rule
from training.export import Column
from training.publishing.card_templates import read_card_template

CARD_TEMPLATE = read_card_template("training.cytokines", "site")
REAL = "Real samples"
SYNTHETIC = "Synthetic only"
AUGMENTED = "Real and synthetic"
SYNTHETIC_WITH_LEAKAGE = "Synthetic only, tested on the VAE's own samples"

CLASSIFIERS: dict[str, Callable[[int], Any]] = {
    "Random forest": lambda seed: RandomForestClassifier(60, random_state=seed),
    "XGBoost": build_boosted_trees,
    "Bagging": lambda seed: BaggingClassifier(random_state=seed),
    "Decision tree": lambda seed: DecisionTreeClassifier(random_state=seed),
    "Gradient boosting": lambda seed: GradientBoostingClassifier(
        n_estimators=50, max_features="sqrt", random_state=seed
    ),
}


@dataclass(frozen=True)
class ExperimentConfig:
    """The sizes and iteration counts of the experiment."""

    fold_count: int = 5
    mice_iteration_count: int = 2
    imputed_dataset_count: int = 1
    synthetic_sample_count: int = 500  # as in the paper
    vae_step_count: int = 600
    explanations_per_class: int = 8  # in each fold
    lime_sample_count: int = 1000  # for each explanation


PAPER_CONFIG = ExperimentConfig(
    fold_count=10,
    mice_iteration_count=10,
    imputed_dataset_count=30,
    vae_step_count=2000,
    explanations_per_class=30,
    lime_sample_count=5000,
)


class PreprocessedFold(NamedTuple):
    """The imputed matrices and training sets of one fold, before any classifier is fitted."""

    columns: Sequence[Column]
    train_matrix: Array
    test_matrix: Array
    training_sets: dict[str, tuple[Array, Array]]


@dataclass(frozen=True)
class CytokineExperiment:
    """Imputation, augmentation, classification and explanation of a site's panels."""

    inputs: Sequence[Column]
    samples: pd.DataFrame
    config: ExperimentConfig
    seed: int

    @cached_property
    def full_dataset(self) -> PreprocessedFold:
        """All samples preprocessed together, with none held out, as in the paper."""
        all_indices = np.arange(len(self.samples))
        return self._preprocess_fold(all_indices, all_indices)

    def cross_validate(self) -> tuple[dict[tuple[str, str], Array], list[SampleExplanation]]:
        """Return the predicted classes by classifier and training set, and held-out explanations."""
        y = encode_severity(self.samples)
        predictions: dict[tuple[str, str], Array] = defaultdict(lambda: np.zeros(len(y), int))
        sample_explanations = []
        for fold_number, (train, test) in enumerate(self._make_folds(self.config.fold_count), start=1):
            print_progress(
                f"Imputation, augmentation and explanations, fold {fold_number} of {self.config.fold_count}"
            )
            fold = self._preprocess_fold(train, test)
            for name, build_classifier in CLASSIFIERS.items():
                for training_set_name, training_set in fold.training_sets.items():
                    model = build_classifier(self.seed).fit(*training_set)
                    predictions[name, training_set_name][test] = model.predict(fold.test_matrix)
                    if training_set_name == AUGMENTED and isinstance(model, XGBClassifier):
                        sample_explanations += self._explain_samples(
                            model, fold, fold.test_matrix, y[test], self.config.explanations_per_class
                        )
        print_progress("The paper's own test, for comparison")
        full_dataset = self.full_dataset
        for name, build_classifier in CLASSIFIERS.items():
            model = build_classifier(self.seed).fit(*full_dataset.training_sets[SYNTHETIC])
            predictions[name, SYNTHETIC_WITH_LEAKAGE] = model.predict(full_dataset.train_matrix)
        return dict(predictions), sample_explanations

    def derive_cut_off_rules(self, site_name: str) -> list[Rule]:
        """Return cut-off rules derived from two thirds of the people.

        The rules are evaluated on the first sample of each remaining person.
        """
        train, test = self._make_folds(3)[0]
        fold = self._preprocess_fold(train, test)
        model = build_boosted_trees(self.seed).fit(*fold.training_sets[AUGMENTED])
        sample_explanations = self._explain_samples(
            model, fold, *fold.training_sets[REAL], 3 * self.config.explanations_per_class
        )
        first_samples = self.samples.iloc[test].drop_duplicates("person")
        # The card is for patients, and controls would inflate a cut-off's performance on them.
        patient_samples = first_samples[first_samples.severity != "healthy"]
        rules = []
        for class_index, severity in enumerate(CLASSES):
            target = CLASS_DESCRIPTIONS[severity]
            test_samples = first_samples if severity == "healthy" else patient_samples
            is_in_class = (test_samples.severity == severity).to_numpy()
            for agreement in explanations.rank_by_agreement(sample_explanations, class_index):
                if not agreement.is_unanimous:
                    continue
                column_index = [column.name for column in fold.columns].index(agreement.analyte)
                column = fold.columns[column_index]
                values = fold.train_matrix[:, column_index]
                concentrations = np.exp(values) if column.log else values
                bounds = explanations.compute_bounds(concentrations, agreement.quartile_bins)
                rule = _build_cut_off_rule(column, severity, site_name, bounds)
                rules.append(validate_rule(rule, target, site_name, test_samples, is_in_class))
        return [rule for rule in rules if rule]

    def _make_folds(self, fold_count: int) -> list[tuple[Array, Array]]:
        return make_fold_indices(encode_severity(self.samples), fold_count, self.seed, self.samples.person)

    def _preprocess_fold(self, train: Array, test: Array) -> PreprocessedFold:
        config = self.config
        y = encode_severity(self.samples)[train]
        columns = fit_column_transforms(self.inputs, self.samples.iloc[train])
        matrix = build_unimputed_matrix(columns, self.samples)
        train_matrix, test_matrix = impute_with_mice_forest(
            matrix[train], matrix[test], config.mice_iteration_count, config.imputed_dataset_count, self.seed
        )
        synthetic_matrix, synthetic_y = generate_samples(
            train_matrix, y, config.synthetic_sample_count, config.vae_step_count, self.seed
        )
        augmented_set = np.vstack([train_matrix, synthetic_matrix]), np.concatenate([y, synthetic_y])
        return PreprocessedFold(
            columns,
            train_matrix,
            test_matrix,
            {REAL: (train_matrix, y), SYNTHETIC: (synthetic_matrix, synthetic_y), AUGMENTED: augmented_set},
        )

    def _explain_samples(
        self, model: XGBClassifier, fold: PreprocessedFold, rows: Array, y: Array, max_per_class: int
    ) -> list[SampleExplanation]:
        train_frame = pd.DataFrame(fold.train_matrix, columns=[column.name for column in fold.columns])
        return explanations.explain_samples(
            model, train_frame, rows, y, max_per_class, self.config.lime_sample_count, self.seed
        )


def _build_cut_off_rule(column: Column, severity: str, site_name: str, bounds: dict[str, Any]) -> Rule:
    conditions = (
        FeatureCondition(column.name, **{bound_name: threshold})
        for bound_name, threshold in bounds.items()
        if threshold is not None
    )
    return Rule(
        id=f"covid-site-cut-off-{column.name.removeprefix('panel_')}-{severity}",
        service=CARD_TEMPLATE["service"],
        kind="cut-off",
        text=f"{column.label} at a level linked to {CLASS_DESCRIPTIONS[severity]} at {site_name}",
        paths=(tuple(conditions),),
        favourable=severity != "severe",
        source=f"LIME, on panels from {site_name}",
    )
