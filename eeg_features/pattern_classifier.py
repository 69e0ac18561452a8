"""A site's ONNX classifier of rhythmic and periodic patterns, replacing the built-in detectors."""

from pathlib import Path

import numpy as np
import onnxruntime

from eeg_features.epochs import Epochs
from eeg_features.errors import RecordingError
from eeg_features.montage import BANANA
from eeg_features.patterns import LABELS, PatternScores

# The columns of its output. As in the paper, the seizure class is not a feature.
OUTPUT_CLASSES = ("pattern_none", "seizure", "pattern_lpd", "pattern_gpd", "pattern_lrda", "pattern_grda")


def classify_patterns(epochs: Epochs, classifier_path: Path) -> PatternScores:
    """Return the pattern scores of each epoch from the ONNX model at `classifier_path`.

    The model takes one epoch at a time: float32, 1 × 16 leads × 2000 samples, in µV.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    inputs = epochs.split_into_epochs(epochs.select_leads(BANANA).astype(np.float32))
    try:
        session = onnxruntime.InferenceSession(classifier_path, options, providers=["CPUExecutionProvider"])
        name = session.get_inputs()[0].name
        output = np.concatenate([session.run(None, {name: epoch[None]})[0] for epoch in inputs], dtype=float)
    except Exception as error:  # onnxruntime's errors share no base class
        raise RecordingError(
            "The pattern classifier is not an ONNX model that takes 1 × 16 leads × 2000 samples."
        ) from error
    has_expected_shape = output.shape == (len(inputs), len(OUTPUT_CLASSES))
    if not (has_expected_shape and (output >= 0).all() and np.allclose(output.sum(axis=1), 1, atol=1e-3)):
        raise RecordingError("The pattern classifier does not return six probabilities that add up to 1.")
    return {name: output[:, OUTPUT_CLASSES.index(name)] for name in LABELS}
