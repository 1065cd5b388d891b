"""Remove the cost of a ResNet's shifts in float32, by giving each frame its own copy of the nodes.

ONNX Runtime keeps feature maps in a blocked layout (NCHWc) between convolutions. An operator that moves data between
frames takes them out of that layout and back, so a shift costs four copies. Here it costs none. The convolutions
before it write its three groups of channels as separate tensors, and the one after it becomes a sum of three:

    conv(shift(x))[t] = conv_0(x_0[t + distance]) + conv_1(x_1[t - distance]) + conv_2(x_2[t])

All frames share the weights, and the number of multiplications does not grow.
"""

from collections.abc import Sequence

from onnx import ModelProto, NodeProto

from vidprep.trainer.exporting.graph_builder import GraphBuilder, get_attributes
from vidprep.trainer.exporting.shifts import Shift, parse_shift

_ELEMENTWISE_OP_TYPES = ("Add", "Relu")


def unroll_frames(model: ModelProto) -> ModelProto:
    """An equivalent model with no placeholders, or `model` itself if it has none or is not a bottleneck ResNet."""
    shifts = [node for node in model.graph.node if parse_shift(node)]
    unrolled_nodes = _find_unrollable_nodes(model)
    unrolled_names = {node.output[0] for node in unrolled_nodes}
    shifted_names = {node.output[0] for node in shifts}
    if not shifts or not shifted_names <= unrolled_names or not _has_pointwise_consumers(model, shifted_names):
        return model
    batched_nodes = [node for node in model.graph.node if node.output[0] not in unrolled_names]
    batched_inputs = {name for node in batched_nodes for name in node.input}
    batched_inputs.update(value.name for value in model.graph.output)
    unroller = _Unroller(model, unrolled_nodes)
    for node in model.graph.node:
        if node.output[0] not in unrolled_names:
            unroller.builder.nodes.append(node)
            continue
        unroller.unroll_node(node)
        if node.output[0] in batched_inputs:
            unroller.stack_frames(node.output[0])
    return unroller.builder.build_model()


def _has_pointwise_consumers(model: ModelProto, names: set[str]) -> bool:
    """True of bottleneck blocks. Basic blocks have few channels, which are cheap to shift and inefficient to split."""
    kernel_shapes = {tensor.name: tensor.dims[2:] for tensor in model.graph.initializer}
    consumers = [node for node in model.graph.node if names.intersection(node.input)]
    return all(node.op_type == "Conv" and kernel_shapes.get(node.input[1]) == [1, 1] for node in consumers)


def _find_unrollable_nodes(model: ModelProto) -> list[NodeProto]:
    """The first convolution, and the nodes that follow from it through a ResNet's operators only."""
    constant_names = {tensor.name for tensor in model.graph.initializer}
    nodes: list[NodeProto] = []
    output_names: set[str] = set()
    for node in model.graph.node:
        if node.op_type == "Conv":
            has_constant_weights = constant_names.issuperset(node.input[1:])
            is_dense = get_attributes(node).get("group", 1) == 1
            is_unrollable = has_constant_weights and is_dense and (not nodes or node.input[0] in output_names)
        else:
            is_supported = node.op_type in (*_ELEMENTWISE_OP_TYPES, "MaxPool") or parse_shift(node) is not None
            is_unrollable = is_supported and output_names.issuperset(node.input)
        if is_unrollable:
            nodes.append(node)
            output_names.add(node.output[0])
    return nodes


class _Unroller:
    def __init__(self, model: ModelProto, nodes: Sequence[NodeProto]) -> None:
        self.builder = GraphBuilder(model, "frame")
        self._shapes = {
            value.name: [axis.dim_value for axis in value.type.tensor_type.shape.dim]
            for value in (*model.graph.input, *model.graph.value_info, *model.graph.output)
        }
        self._shifts_by_output = {node.output[0]: shift for node in nodes if (shift := parse_shift(node))}
        self._frame_indices = range(next(iter(self._shifts_by_output.values())).segments)
        # The values that are computed as groups of channels, with the shift that defines the groups.
        self._grouped_values: dict[str, Shift] = {}
        for node in reversed(nodes):
            shift = parse_shift(node) or self._grouped_values.get(node.output[0])
            if shift and node.op_type not in ("Conv", "MaxPool"):
                self._grouped_values |= dict.fromkeys(node.input, shift)
        # For each value of the original graph, its name in each frame: whole, or as groups of channels.
        self._frames: dict[str, list[str]] = {}
        # A group is missing if it would come from outside the clip, and is therefore zero.
        self._groups: dict[str, list[dict[range, str]]] = {}

    def unroll_node(self, node: NodeProto) -> None:
        output = node.output[0]
        if shift := parse_shift(node):
            groups = self._get_groups(node.input[0], shift)
            self._groups[output] = [
                {
                    channels: groups[frame + offset][channels]
                    for channels, offset in shift.channel_groups
                    if frame + offset in self._frame_indices
                }
                for frame in self._frame_indices
            ]
        elif node.op_type == "Conv":
            self._unroll_convolution(node)
        elif node.op_type in _ELEMENTWISE_OP_TYPES and (shift := self._grouped_values.get(output)):
            operands = [self._get_groups(name, shift) for name in node.input]
            self._groups[output] = [
                {
                    channels: self.builder.add_copy(node, [operand[frame][channels] for operand in operands])
                    for channels, _ in shift.channel_groups
                }
                for frame in self._frame_indices
            ]
        else:
            frame_inputs = zip(*map(self._get_frames, node.input), strict=True)
            self._frames[output] = [self.builder.add_copy(node, inputs) for inputs in frame_inputs]

    def stack_frames(self, name: str) -> None:
        """Compute the original value `name`, of shape [B * T, C, H, W]."""
        clips = self.builder.add_node("Concat", self._get_frames(name), axis=1)
        self.builder.add_reshape(clips, [-1, *self._shapes[name][1:]], name)

    def _unroll_convolution(self, node: NodeProto) -> None:
        builder = self.builder
        source, weights_name, *bias_names = node.input
        output = node.output[0]
        weights = builder.get_constant(weights_name)
        if shift := self._shifts_by_output.get(source):
            group_weights = {
                channels: builder.add_constant(weights[:, channels]) for channels, _ in shift.channel_groups
            }
            self._frames[output] = [
                self._sum_convolutions(node, groups, group_weights) for groups in self._groups[source]
            ]
        elif shift := self._grouped_values.get(output):
            parameters = [weights, *map(builder.get_constant, bias_names)]
            group_parameters = {
                channels: [builder.add_constant(parameter[channels]) for parameter in parameters]
                for channels, _ in shift.channel_groups
            }
            self._groups[output] = [
                {channels: builder.add_copy(node, [frame, *names]) for channels, names in group_parameters.items()}
                for frame in self._get_frames(source)
            ]
        else:
            self._frames[output] = [
                builder.add_copy(node, [frame, *node.input[1:]]) for frame in self._get_frames(source)
            ]

    def _sum_convolutions(self, node: NodeProto, groups: dict[range, str], group_weights: dict[range, str]) -> str:
        """ONNX Runtime fuses each Add into the convolution before it. Only the first term has the bias."""
        (first_channels, first_group), *other_groups = groups.items()
        total = self.builder.add_copy(node, [first_group, group_weights[first_channels], *node.input[2:]])
        for channels, group in other_groups:
            term = self.builder.add_copy(node, [group, group_weights[channels]])
            total = self.builder.add_node("Add", [term, total])
        return total

    def _get_frames(self, name: str) -> list[str]:
        builder = self.builder
        if name in self._frames:
            return self._frames[name]
        if name in self._groups:
            frames = [builder.add_node("Concat", list(groups.values()), axis=1) for groups in self._groups[name]]
        else:  # The input of the first convolution.
            clip_shape = [len(self._frame_indices), *self._shapes[name][1:]]
            clips = builder.add_reshape(name, [-1, *clip_shape])
            # ONNX Runtime fuses an Add into a convolution only if it can prove that the batch sizes are equal.
            builder.declare_shape(clips, ["clips", *clip_shape])
            frames = [
                builder.add_node("Gather", [clips, builder.add_constant(frame)], axis=1)
                for frame in self._frame_indices
            ]
        self._frames[name] = frames
        return frames

    def _get_groups(self, name: str, shift: Shift) -> list[dict[range, str]]:
        if name not in self._groups:  # The output of the stem's MaxPool.
            indices = {channels: self.builder.add_constant(list(channels)) for channels, _ in shift.channel_groups}
            self._groups[name] = [
                {channels: self.builder.add_node("Gather", [frame, indices[channels]], axis=1) for channels in indices}
                for frame in self._frames[name]
            ]
        return self._groups[name]
