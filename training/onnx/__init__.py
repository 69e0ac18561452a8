"""Construction of ONNX graphs that output a model's probabilities and exact SHAP values."""
