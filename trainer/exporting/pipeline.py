"""The steps from a network to the verified content of an .onnx file. Importing this needs the `onnx` extra."""

from typing import NamedTuple

from onnx import ModelProto
from torch import nn

from vidprep.inference import Model
from vidprep.inference.onnx_file import OnnxMetadata
from vidprep.inference.onnx_model import create_onnx_model
from vidprep.trainer.exporting.conversion import convert_network, serialize_model
from vidprep.trainer.exporting.int8_data import Int8Comparison, Int8Data
from vidprep.trainer.exporting.quantization import quantize_model
from vidprep.trainer.exporting.shifts import add_convolution_shift, add_gather_shift, replace_shifts
from vidprep.trainer.exporting.unrolling import unroll_frames
from vidprep.trainer.exporting.verification import verify_export


class OnnxFile(NamedTuple):
    content: bytes
    probability_difference: float
    comparison: Int8Comparison | None


def build_onnx_file(network: nn.Module, metadata: OnnxMetadata, int8_data: Int8Data | None) -> OnnxFile:
    """The file is in int8 if `int8_data` is given."""

    def open_graph(graph: ModelProto) -> tuple[bytes, Model]:
        content = serialize_model(graph, metadata)
        return content, create_onnx_model(content, "The exported model")

    traced_graph = convert_network(network, metadata.input_spec)
    if int8_data is None:
        content, model = open_graph(replace_shifts(unroll_frames(traced_graph), add_gather_shift))
        return OnnxFile(content, verify_export(network, model), comparison=None)

    float_graph = replace_shifts(traced_graph, add_convolution_shift)
    _, float_model = open_graph(float_graph)
    probability_difference = verify_export(network, float_model)
    content, int8_model = open_graph(quantize_model(float_graph, int8_data.iterate_calibration_views()))
    return OnnxFile(content, probability_difference, int8_data.compare_models(float_model, int8_model))
