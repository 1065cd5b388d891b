"""Rewrite an ONNX graph by building a new list of nodes for it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper


class GraphBuilder:
    """`model` is not modified. Values are identified by their names, as in ONNX."""

    def __init__(self, model: ModelProto, name_prefix: str) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, TensorProto] = {tensor.name: tensor for tensor in model.graph.initializer}
        self._value_infos = list(model.graph.value_info)
        self._model = model
        self._name_prefix = name_prefix

    def get_constant(self, name: str) -> NDArray[Any]:
        return numpy_helper.to_array(self.constants[name])

    def add_constant(self, value: ArrayLike) -> str:
        name = f"{self._name_prefix}_constant_{len(self.constants)}"
        self.constants[name] = numpy_helper.from_array(np.asarray(value), name)
        return name

    def add_node(self, op_type: str, inputs: Sequence[str], output: str | None = None, **attributes: Any) -> str:
        """Return the name of the node's output."""
        name = f"{self._name_prefix}_{op_type}_{len(self.nodes)}"
        output = output or f"{name}_output"
        self.nodes.append(helper.make_node(op_type, inputs, [output], name, **attributes))
        return output

    def add_copy(self, node: NodeProto, inputs: Sequence[str]) -> str:
        """Apply the operation and attributes of `node` to other inputs."""
        return self.add_node(node.op_type, inputs, **get_attributes(node))

    def add_reshape(self, value: str, shape: Sequence[int], output: str | None = None) -> str:
        return self.add_node("Reshape", [value, self.add_constant(shape)], output)

    def declare_shape(self, name: str, shape: Sequence[int | str]) -> None:
        self._value_infos.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))

    def build_model(self) -> ModelProto:
        """The model with `nodes`, and only the constants that they use."""
        source = self._model
        used_names = {name for node in self.nodes for name in node.input}
        # The branches of a control-flow node can use constants that are not among its inputs.
        has_subgraphs = any(attribute.HasField("g") for node in self.nodes for attribute in node.attribute)
        constants = [tensor for name, tensor in self.constants.items() if has_subgraphs or name in used_names]
        output_names = {name for node in self.nodes for name in node.output}
        graph = helper.make_graph(
            self.nodes,
            source.graph.name,
            source.graph.input,
            source.graph.output,
            constants,
            value_info=[value for value in self._value_infos if value.name in output_names],
        )
        domains = {"", *(node.domain for node in self.nodes)}
        opsets = [opset for opset in source.opset_import if source.functions or opset.domain in domains]
        return helper.make_model(graph, opset_imports=opsets, ir_version=source.ir_version, functions=source.functions)


def get_attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
