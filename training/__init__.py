"""Offline work: cohorts, the papers' methods, ONNX export and reports."""

import os

# onnxruntime sends telemetry unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
