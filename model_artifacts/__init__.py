"""Models and rules stored as data, and the code that turns features into an assessment."""

import os

# Unless this is set before onnxruntime is imported, it sends telemetry from a thread that also makes
# forked workers hang at exit.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
