"""From a torch network to the bytes of an .onnx file."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from onnx import ModelProto
from torch import nn

from vidprep.errors import UsageError
from vidprep.inference import InputSpec, onnx_file
from vidprep.trainer.models.shift import enable_shift_placeholders
from vidprep.version import __version__

_OPSET_VERSION = 20


def convert_network(network: nn.Module, input_spec: InputSpec) -> ModelProto:
    """The graph takes any number of views of `input_spec.view_shape`. Its shifts are placeholders."""
    example = torch.zeros(2, *input_spec.view_shape)  # torch would treat an axis of size 1 as a constant.
    try:
        with suppress_library_messages(), enable_shift_placeholders():
            program = torch.onnx.export(
                network,
                (example,),
                input_names=[onnx_file.INPUT_NAME],
                output_names=[onnx_file.OUTPUT_NAME],
                dynamic_shapes=({0: "batch"},),
                opset_version=_OPSET_VERSION,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UsageError(
            f"torch cannot convert this network to ONNX: {cause}\n"
            "Its forward method must not branch on the values of tensors. Change it, or predict with the .pt file."
        ) from error
    assert program is not None
    model: ModelProto = program.model_proto
    # These hold stack traces, with the paths of local files.
    graph = model.graph
    for item in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        item.ClearField("metadata_props")
    return model


def serialize_model(model: ModelProto, metadata: onnx_file.OnnxMetadata) -> bytes:
    """The content of the file. It sets the producer and the metadata of `model`."""
    model.producer_name = onnx_file.PRODUCER_NAME
    model.producer_version = __version__
    model.ClearField("metadata_props")
    model.metadata_props.add(key=onnx_file.METADATA_KEY, value=onnx_file.serialize_metadata(metadata))
    # Protobuf merges concatenated messages, which puts this entry last whatever other fields the model has.
    trailer = ModelProto()
    trailer.metadata_props.add(key=onnx_file.CHECKSUM_KEY, value="0" * onnx_file.CHECKSUM_LENGTH)
    content: bytes = model.SerializeToString() + trailer.SerializeToString()
    return content[: -onnx_file.CHECKSUM_LENGTH] + onnx_file.compute_checksum(content)


@contextmanager
def suppress_library_messages() -> Iterator[None]:
    """The exporter and the quantizer warn about their own internals, partly through the root logger."""
    previous_level = logging.root.manager.disable
    # Without a handler, `logging.warning` would install one, and so disable the caller's later `basicConfig`.
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
        logging.root.removeHandler(handler)
