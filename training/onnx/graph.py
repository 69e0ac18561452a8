"""A small builder of ONNX graphs.

Tensor names are sequential, so the same model always serialises to the same bytes.
"""

from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx import ModelProto, NodeProto, TensorProto, checker, helper, numpy_helper

OPSETS = {"": 17, "ai.onnx.ml": 3}
OUTPUT_NAMES = ("probabilities", "base", "shap")

type Array = NDArray[Any]


class GraphBuilder:
    """An ONNX graph under construction. Each `add_*` method returns the name of its output tensor."""

    def __init__(self) -> None:
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []

    def add_constant(self, value: ArrayLike, dtype: DTypeLike = np.float32, name: str | None = None) -> str:
        name = name or f"c{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value, dtype=dtype), name))
        return name

    def add_integers(self, value: ArrayLike) -> str:
        return self.add_constant(value, np.int64)

    def add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        output = f"v{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def inline_model(self, model: ModelProto, input_name: str) -> str:
        """Append the nodes of `model`, with `input_name` as its input, and return its last output."""
        names = {model.graph.input[0].name: input_name}
        for tensor in model.graph.initializer:
            value = numpy_helper.to_array(tensor)
            names[tensor.name] = self.add_constant(value, value.dtype)
        for node in model.graph.node:
            names |= {name: f"v{len(self._nodes)}_{i}" for i, name in enumerate(node.output)}
            inputs = [names[name] for name in node.input]
            outputs = [names[name] for name in node.output]
            self._nodes.append(helper.make_node(node.op_type, inputs, outputs, domain=node.domain))
            self._nodes[-1].attribute.extend(node.attribute)
        return names[model.graph.output[-1].name]

    def serialize_model(
        self, results: tuple[str, str, str], *, feature_count: int, margin_count: int, outcome_count: int
    ) -> bytes:
        """Return the serialised model. `results` names its probabilities, base and shap tensors."""
        shapes: list[list[int | str]] = [
            ["rows", outcome_count],
            [margin_count],
            ["rows", margin_count, feature_count],
        ]
        output_nodes = [
            helper.make_node("Identity", [result], [name])
            for result, name in zip(results, OUTPUT_NAMES, strict=True)
        ]
        graph = helper.make_graph(
            self._nodes + output_nodes,
            "model",
            [helper.make_tensor_value_info("features", TensorProto.FLOAT, ["rows", feature_count])],
            [
                helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
                for name, shape in zip(OUTPUT_NAMES, shapes, strict=True)
            ],
            self._constants,
        )
        opsets = [helper.make_opsetid(domain, version) for domain, version in OPSETS.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=8, producer_name="immune-cds")
        checker.check_model(model)
        return bytes(model.SerializeToString(deterministic=True))


def run_graph(graph: bytes, rows: Array) -> list[Array]:
    """Run `graph` on encoded `rows`, and return the probabilities, base values and SHAP values."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    # A deep forest needs megabytes for each row.
    batches = np.array_split(rows.astype(np.float32), len(rows) // 32 + 1)
    batch_outputs = [session.run(OUTPUT_NAMES, {"features": batch}) for batch in batches]
    probabilities, base, shap = zip(*batch_outputs, strict=True)
    return [output.astype(float) for output in (np.concatenate(probabilities), base[0], np.concatenate(shap))]
