"""Export of a fitted model to a directory that the service can run: an ONNX graph and its card.

    columns = [
        Column("nlr", "Neutrophil-to-lymphocyte ratio", clip=(0.5, 25), log=True, required=True),
        Column("albumin", "Albumin", unit="g/dL", impute=3.8),
        Column("sex", "Sex", levels=("female", "male"), impute="male"),
    ]
    estimator = make_pipeline(StandardScaler(), LogisticRegression()).fit(design(columns, frame), y)
    graph = export(estimator, columns, frame)
    model = save(out, graph, id="my-model", features=describe(columns, frame), version="1", service=..., ...)
    probabilities, base, shap = model.run_graph(encode(columns, frame))

`frame` has a column for each feature, in clinical units, with categories as strings and NaN for missing.

`export` takes a LogisticRegression (alone or after a StandardScaler), a RandomForestClassifier, an
XGBClassifier or a HistGradientBoostingClassifier, with two classes or more, or a GradientBoostingClassifier
with two. `calibration=LinearCalibration(slope, intercept)` maps `compute_raw_output` to log-odds; fit it with
`training.evaluation.metrics.fit_calibration_line` on out-of-fold `compute_raw_output`.

`export_linear` takes coefficients instead: a published model, or an ordinal one with `cut_points`.
`recalibrate` changes the calibration of a graph that is already exported.
"""

from training.onnx.columns import Column, design, encode, get_design_names
from training.onnx.errors import ExportError
from training.onnx.exporter import compute_raw_output, export, export_linear
from training.onnx.graph import run_graph
from training.onnx.linear import Cap
from training.onnx.outputs import LinearCalibration, recalibrate
from training.publishing.model_directory import compute_quantiles, describe, save

__all__ = [
    "Cap",
    "Column",
    "ExportError",
    "LinearCalibration",
    "compute_quantiles",
    "compute_raw_output",
    "describe",
    "design",
    "encode",
    "export",
    "export_linear",
    "get_design_names",
    "recalibrate",
    "run_graph",
    "save",
]
