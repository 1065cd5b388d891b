"""Convert a network's convolutions to int8."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto
from onnxruntime import ExecutionOrder, GraphOptimizationLevel
from onnxruntime.quantization import MinMaxCalibrater, QuantFormat, QuantType, quantize_static, save_tensors_data

from vidprep.errors import UsageError
from vidprep.inference.onnx_file import INPUT_NAME
from vidprep.inference.onnx_model import create_session, create_session_options
from vidprep.trainer.exporting.conversion import suppress_library_messages

# The convolutions, and the operators between them, which would otherwise convert each feature map to float32 and back.
_QUANTIZED_OP_TYPES = ["Conv", "Add", "Relu", "Clip", "MaxPool", "Reshape", "Transpose"]


class _CalibrationReader:
    """One view at a time, so that memory does not grow with their number."""

    def __init__(self, views: Iterable[NDArray[np.float32]]) -> None:
        self._inputs = ({INPUT_NAME: view[None]} for view in views)

    def get_next(self) -> dict[str, NDArray[np.float32]] | None:
        return next(self._inputs, None)


def quantize_model(model: ModelProto, calibration_views: Iterable[NDArray[np.float32]]) -> ModelProto:
    """The range of each feature map is measured on `calibration_views`."""
    if not any(node.op_type == "Conv" for node in model.graph.node):
        raise UsageError("--int8 converts convolutions, and this network has none. Omit --int8.")
    with TemporaryDirectory(prefix="vidprep-") as directory, suppress_library_messages():
        float_path = Path(directory, "float32.onnx")
        quantized_path = Path(directory, "int8.onnx")
        ranges_path = Path(directory, "ranges.json")
        onnx.save(model, float_path)
        _write_ranges(float_path, calibration_views, ranges_path)
        quantize_static(
            float_path,
            quantized_path,
            calibration_cache_path=ranges_path,
            quant_format=QuantFormat.QDQ,
            op_types_to_quantize=_QUANTIZED_OP_TYPES,
            nodes_to_exclude=_list_input_nodes(model),
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            per_channel=True,
            # Without VNNI, x86 adds pairs of products in 16 bits. 2 * 255 * 127 would saturate; 2 * 255 * 64 does not.
            reduce_range=True,
        )
        return onnx.load(quantized_path)


def _write_ranges(model_path: Path, views: Iterable[NDArray[np.float32]], ranges_path: Path) -> None:
    """`quantize_static` can do this itself, but on every core of the host, and with all feature maps in memory."""
    augmented_path = model_path.with_name("augmented.onnx")
    # A range is the mean of the views' ranges. Their union is set by outliers, and doubles a MobileNet's error.
    calibrator = MinMaxCalibrater(model_path, _QUANTIZED_OP_TYPES, str(augmented_path), moving_average=True)
    calibrator.augment_graph()
    options = create_session_options()
    options.graph_optimization_level = GraphOptimizationLevel.ORT_DISABLE_ALL
    # In this order, each feature map is measured and freed before the next layers run.
    options.execution_order = ExecutionOrder.PRIORITY_BASED
    calibrator.infer_session = create_session(augmented_path.read_bytes(), options)
    calibrator.collect_data(_CalibrationReader(views))
    save_tensors_data(calibrator.compute_data(), ranges_path)


def _list_input_nodes(model: ModelProto) -> list[str]:
    """The nodes before any convolution. Frame differences would be lost if the frames were rounded first."""
    feature_names: set[str] = set()
    node_names = []
    for node in model.graph.node:
        if node.op_type == "Conv" or feature_names.intersection(node.input):
            feature_names.update(node.output)
        else:
            node_names.append(node.name)
    return node_names
