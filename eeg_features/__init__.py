"""Extraction of clinical findings and quantitative features from an EEG recording."""

import os

# Unless this is set before onnxruntime is imported, it sends telemetry.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
