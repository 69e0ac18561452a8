"""A model loaded from its directory: its card and its ONNX graph.

The graph takes `features` (float32, rows × features; clinical units; NaN for missing) and returns
`probabilities` (rows × outcomes), `base` (margins) and `shap` (rows × margins × features). A binary model has
one outcome and one margin, its log-odds. A model with classes has a margin for each class. An ordinal model
has one margin, its ranking score.
"""

import bisect
import codecs
import hashlib
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from immune_cds_core.errors import DataError
from immune_cds_core.values import Known, Values
from model_artifacts.assessment import Assessment, ReasonCode
from model_artifacts.card import InputFeature, ModelCard, OutOfDistributionCheck, WarningThreshold
from model_artifacts.guards import add_standard_guards

# NumPy and onnxruntime are imported on first use, to shorten command start-up.
if TYPE_CHECKING:
    from numpy.typing import NDArray


class ModelError(DataError):
    """A model directory or rules file that cannot be served."""


def read_json[T](path: Path, target_type: type[T], description: str) -> T:
    """Decode `path` as `target_type`. `description` names that type in the `ModelError` on failure."""
    try:
        return msgspec.json.decode(path.read_bytes().removeprefix(codecs.BOM_UTF8), type=target_type)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not {description}: {error}.") from error


class Model:
    """A model card and the ONNX graph whose checksum it records."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.card = add_standard_guards(read_json(directory / "card.json", ModelCard, "a model card"))
        try:
            self.graph = (directory / "model.onnx").read_bytes()
        except OSError as error:
            raise ModelError(f"Cannot read {error.filename}: {error.strerror}.") from error
        if hashlib.sha256(self.graph).hexdigest() != self.card.sha256:
            raise ModelError(
                f"{directory / 'model.onnx'} does not have the SHA-256 checksum in its card.json."
            )
        self.features = {feature.name: feature for feature in self.card.features}
        conditions = [
            *(criterion.condition for criterion in self.card.population),
            *(guard.when for guard in self.card.guards),
            *(caveat.when for caveat in self.card.caveats),
        ]
        condition_features = {condition.feature for condition in conditions if condition}
        self.referenced_features = frozenset(self.features) | condition_features

    @cached_property
    def _session(self) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        # Parallelism comes from worker processes, and a session without threads survives a fork.
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.enable_cpu_mem_arena = False
        return onnxruntime.InferenceSession(self.graph, options, providers=["CPUExecutionProvider"])

    def validate_graph(self) -> None:
        """Run the graph once, so that a mismatch with its card fails before any patient is scored."""
        try:
            probabilities, _, shap = self.run_graph([[0.0] * len(self.features)])
        except Exception as error:  # onnxruntime's errors share no base class
            raise ModelError(
                f"{self.directory / 'model.onnx'} does not run on its card's features."
            ) from error
        outcome_count = len(self.card.classes) or 1
        margin_count = outcome_count if self.card.kind == "classes" else 1
        if (probabilities.shape, shap.shape) != ((1, outcome_count), (1, margin_count, len(self.features))):
            raise ModelError(
                f"{self.directory / 'model.onnx'} does not give the outcomes that its card names."
            )

    def run_graph(self, rows: NDArray[Any] | list[list[float]]) -> list[NDArray[Any]]:
        """Return the graph's `probabilities`, `base` and `shap` for `rows`, without population checks."""
        import numpy as np

        inputs = {"features": np.asarray(rows, np.float32)}
        outputs = self._session.run(["probabilities", "base", "shap"], inputs)
        return [output.astype(np.float64) for output in outputs]

    def build_input_row(self, values: Values) -> list[float]:
        return [encode_input(feature, values.get(feature.name)) for feature in self.card.features]

    def build_unscored_assessment(
        self,
        reason: str,
        *codes: ReasonCode,
        missing: Sequence[str] = (),
        excluded_by: Sequence[str] = (),
        guard: str | None = None,
    ) -> Assessment:
        card = self.card
        return Assessment(
            model=card.id,
            version=card.version,
            evidence=card.evidence,
            status="not-scored",
            reason=reason,
            reason_codes=codes,
            excluded_by=tuple(excluded_by),
            missing=tuple(missing),
            guard=guard,
        )

    def find_highest_threshold_met(self, probability: float) -> WarningThreshold | None:
        met_thresholds = [
            threshold for threshold in self.card.thresholds if probability >= threshold.at_least
        ]
        return max(met_thresholds, key=lambda threshold: threshold.at_least, default=None)

    def get_percentile_rank(self, risk: float) -> float | None:
        """Return the proportion of the reference cohort with a lower risk, or None without quantiles."""
        quantiles = self.card.risk_quantiles
        if not quantiles:
            return None
        return min(max((bisect.bisect(quantiles, risk) - 0.5) / (len(quantiles) - 1), 0.0), 1.0)

    def is_out_of_distribution(self, check: OutOfDistributionCheck, values: Values) -> bool:
        if self._compute_fraction_out_of_range(values) > check.share:
            return True
        return check.factor is not None and self._compute_common_scale_factor(values) > check.factor

    def _compute_common_scale_factor(self, values: Values) -> float:
        """Return how many times above or below their training medians the inputs lie, taken together."""
        weighted_shift = total_weight = 0.0
        for name, (log_median, weight) in self._log_scales.items():
            if (input_value := encode_input(self.features[name], values.get(name))) > 0:
                weighted_shift += weight * (math.log(input_value) - log_median)
                total_weight += weight
        return math.exp(abs(weighted_shift / total_weight)) if total_weight else 1.0

    @cached_property
    def _log_scales(self) -> dict[str, tuple[float, float]]:
        """Each feature's log median and weight.

        Illness shifts the inputs with the widest spread, so stable inputs get the most weight.
        """
        import numpy as np

        inner_quantiles = {feature.name: feature.quantiles[1:-1] for feature in self.card.features}
        log_quantiles = {
            name: np.log(quantiles)
            for name, quantiles in inner_quantiles.items()
            if quantiles and 0 < quantiles[0] < quantiles[-1]
        }
        return {
            name: (float(np.median(quantiles)), float(quantiles.var() ** -2))
            for name, quantiles in log_quantiles.items()
        }

    def _compute_fraction_out_of_range(self, values: Values) -> float:
        out_of_range_flags = [
            not feature.quantiles[0] <= input_value <= feature.quantiles[-1]
            for feature, input_value in zip(self.card.features, self.build_input_row(values), strict=True)
            if feature.quantiles and not math.isnan(input_value)
        ]
        return sum(out_of_range_flags) / len(out_of_range_flags) if out_of_range_flags else 0.0


def encode_input(feature: InputFeature, known: Known | None) -> float:
    """Return `known` as a graph input: its number, its level's index, or NaN if it is missing."""
    if known is None:
        return math.nan
    if isinstance(known.value, str):
        return feature.levels.index(known.value) if known.value in feature.levels else math.nan
    return known.value
