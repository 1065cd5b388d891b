"""An .onnx file as a `Model`, on ONNX Runtime. Nothing here imports torch."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from joblib import cpu_count
from numpy.typing import NDArray

from vidprep.errors import UsageError
from vidprep.extras import import_optional
from vidprep.inference.model import Model
from vidprep.inference.onnx_file import INPUT_NAME, METADATA_KEY, OUTPUT_NAME, parse_metadata, read_onnx_file

_ERROR_LOG_SEVERITY = 3


def load_onnx_model(path: Path, *, factory: str | None, device: str | None) -> Model:
    if factory:
        raise UsageError(f"model is {factory!r}, but {path} contains its own network. Omit --model.")
    if device not in (None, "cpu"):
        raise UsageError(f"device is {device!r}, but an .onnx file runs on the CPU. Omit --device, or use the .pt.")
    return create_onnx_model(read_onnx_file(path), str(path))


def create_onnx_model(content: bytes, source_name: str) -> Model:
    session = create_session(content, create_session_options())
    metadata = parse_metadata(session.get_modelmeta().custom_metadata_map[METADATA_KEY], source_name)
    view_shape = metadata.input_spec.view_shape

    def compute_logits(views: NDArray[np.float32]) -> NDArray[np.float32]:
        if views.shape[1:] != view_shape:
            raise UsageError(
                f"{source_name} takes views of shape {view_shape}, not {views.shape[1:]}. The views accurate and dense "
                "have larger crops, and need the .pt file. Use other views, such as whole or 3crop."
            )
        logits: NDArray[np.float32] = session.run([OUTPUT_NAME], {INPUT_NAME: views})[0]
        return logits

    return Model(
        input_spec=metadata.input_spec,
        training_data=metadata.training_data,
        compute_logits=compute_logits,
        is_run_finished=metadata.is_run_finished,
    )


def create_session(content: bytes, options: Any) -> Any:
    onnxruntime = import_optional("onnxruntime")
    onnxruntime.disable_telemetry_events()
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def create_session_options() -> Any:
    options = import_optional("onnxruntime").SessionOptions()
    options.intra_op_num_threads = count_threads()
    options.log_severity_level = _ERROR_LOG_SEVERITY
    # Otherwise idle threads spin, on the cores that decode the next window.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def count_threads() -> int:
    """ONNX Runtime's default is every core of the host, whatever the container's quota or the process's affinity."""
    core_count = int(min(cpu_count(), cpu_count(only_physical_cores=True)))
    requested_count = os.environ.get("OMP_NUM_THREADS", "")  # torch respects it too.
    if requested_count.isdecimal() and int(requested_count) > 0:
        return min(core_count, int(requested_count))
    return core_count
