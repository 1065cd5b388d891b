"""Replace the placeholder nodes of the temporal shift with standard ONNX operators."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto

from vidprep.trainer.exporting.graph_builder import GraphBuilder, get_attributes
from vidprep.trainer.models.shift import PLACEHOLDER_OP_TYPE


class Shift(NamedTuple):
    """The attributes of a placeholder, whose input and output are [B * segments, channels, height, width]."""

    segments: int
    distance: int
    channels: int
    height: int
    width: int

    @property
    def channel_groups(self) -> list[tuple[range, int]]:
        """Each range of channels, with the offset of the frame that it comes from."""
        size = self.channels // 8
        return [
            (range(size), self.distance),
            (range(size, 2 * size), -self.distance),
            (range(2 * size, self.channels), 0),
        ]


def parse_shift(node: NodeProto) -> Shift | None:
    return Shift(**get_attributes(node)) if node.op_type == PLACEHOLDER_OP_TYPE else None


def replace_shifts(model: ModelProto, add_shift: Callable[[GraphBuilder, Shift, str, str], None]) -> ModelProto:
    """`add_shift` takes the names of the placeholder's input and output."""
    builder = GraphBuilder(model, "shift")
    for node in model.graph.node:
        if shift := parse_shift(node):
            add_shift(builder, shift, node.input[0], node.output[0])
        else:
            builder.nodes.append(node)
    return builder.build_model()


def add_gather_shift(builder: GraphBuilder, shift: Shift, source: str, output: str) -> None:
    """For float32, where each channel is contiguous: a Gather of channels, from a clip with one more that is zero."""
    zero_index = shift.segments * shift.channels
    indices = np.full((shift.segments, shift.channels), zero_index)
    for frame in range(shift.segments):
        for channels, offset in shift.channel_groups:
            if 0 <= frame + offset < shift.segments:
                indices[frame, channels] = (frame + offset) * shift.channels + np.array(channels)
    planes = builder.add_reshape(source, [-1, zero_index, shift.height * shift.width])
    padded_planes = builder.add_node("Pad", [planes, builder.add_constant([0, 0, 0, 0, 1, 0])])
    shifted = builder.add_node("Gather", [padded_planes, builder.add_constant(indices.ravel())], axis=1)
    builder.add_reshape(shifted, [-1, shift.channels, shift.height, shift.width], output)


def add_convolution_shift(builder: GraphBuilder, shift: Shift, source: str, output: str) -> None:
    """For int8: a depthwise convolution over time, on [B, channels, segments, height * width].

    ONNX Runtime runs int8 convolutions channels-last. In that layout the Transposes cancel, and a Reshape is free.
    """
    filters = np.zeros((shift.channels, 1, 3, 1), np.float32)
    for channels, offset in shift.channel_groups:
        filters[channels, 0, 1 + offset // shift.distance] = 1
    frames = builder.add_node("Transpose", [source], perm=[0, 2, 3, 1])
    clips = builder.add_reshape(frames, [-1, shift.segments, shift.height * shift.width, shift.channels])
    shifted = builder.add_node(
        "Conv",
        [builder.add_node("Transpose", [clips], perm=[0, 3, 1, 2]), builder.add_constant(filters)],
        group=shift.channels,
        dilations=[shift.distance, 1],
        pads=[shift.distance, 0, shift.distance, 0],
    )
    shifted_clips = builder.add_node("Transpose", [shifted], perm=[0, 2, 3, 1])
    shifted_frames = builder.add_reshape(shifted_clips, [-1, shift.height, shift.width, shift.channels])
    builder.add_node("Transpose", [shifted_frames], output, perm=[0, 3, 1, 2])
