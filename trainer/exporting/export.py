"""`vidprep export RUN --format onnx`: write a checkpoint as one file that runs without torch."""

import os
from dataclasses import dataclass
from pathlib import Path

from vidprep.dataset import DESCRIPTION_NAME, Dataset, ensure_dataset
from vidprep.errors import UsageError, translate_os_errors
from vidprep.extras import import_optional
from vidprep.inference.onnx_file import OnnxMetadata
from vidprep.storage import open_atomic, parse_local_path
from vidprep.trainer.checkpoint import is_run_finished, load_checkpoint, resolve_checkpoint_path
from vidprep.trainer.exporting.int8_data import Int8Comparison, Int8Data
from vidprep.trainer.torch_model import describe_training_data


@dataclass(frozen=True, kw_only=True)
class ModelExport:
    """The result of `export_model`.

    Attributes:
        path: The file that was written.
        checkpoint: The .pt file that it was converted from.
        size_bytes: The size of the file.
        probability_difference: The largest difference between the probabilities of torch and of the float32 export.
        int8: The accuracy before and after the conversion to int8, or None for a float32 export.
        is_run_finished: Whether the run that trained the model completed all of its epochs.
    """

    path: Path
    checkpoint: Path
    size_bytes: int
    probability_difference: float
    int8: Int8Comparison | None
    is_run_finished: bool


@translate_os_errors()
def export_model(
    checkpoint: str | os.PathLike[str],
    *,
    output_path: str | os.PathLike[str] | None = None,
    int8: bool = False,
    data: str | os.PathLike[str] | Dataset | None = None,
    model: str | None = None,
    progress: bool = False,
) -> ModelExport:
    """Write a trained model as one .onnx file, with its classes and preprocessing, for `Predictor` to run.

    The export is compared with torch before it is written. If anything fails, `output_path` is left as it was.

    Args:
        checkpoint: A .pt file or a run directory.
        output_path: The file to write or replace. It must end in `.onnx`. The default is `model.onnx`, or
            `model-int8.onnx`, beside the checkpoint.
        int8: Whether to convert the convolutions to int8. It calibrates on training clips of the run's protocol, and
            scores the held-out clips before and after.
        data: The dataset that the model was trained on, or its path or URL. It is required with `int8`, and only then.
        model: `package.module:factory`. It is required for a checkpoint of a custom network.
        progress: Whether to show progress bars on a terminal.

    Returns:
        The file's path and size, and the results of the comparisons.

    Raises:
        UsageError: If an argument is invalid, the `onnx` extra is not installed, or the network cannot be converted
            or gives other scores afterwards.
        CorruptDataError: If the checkpoint or the dataset is damaged.
        ResourceError: If the disk is full.
    """
    if int8 and data is None:
        raise UsageError("--int8 calibrates on training clips. Name the model's dataset with --data (data in Python).")
    if data is not None and not int8:
        raise UsageError("--data is used only to calibrate an int8 model. Add --int8 (int8 in Python), or omit --data.")
    for module_name in ("onnx", "onnxruntime", "onnxscript"):
        import_optional(module_name)
    source_path = parse_local_path(checkpoint)
    if (source_path / DESCRIPTION_NAME).is_file():
        raise UsageError(f"{source_path} is a dataset, but an .onnx file is exported from a run directory or a .pt.")
    checkpoint_path = resolve_checkpoint_path(source_path)
    default_path = checkpoint_path.with_name("model-int8.onnx" if int8 else "model.onnx")
    path = default_path if output_path is None else _parse_output_path(output_path)
    source = load_checkpoint(checkpoint_path)
    network = source.model(model)
    metadata = OnnxMetadata(source.input_spec, describe_training_data(source), is_run_finished(source, checkpoint_path))
    int8_data = None if data is None else Int8Data(source, ensure_dataset(data), progress)

    from vidprep.trainer.exporting.pipeline import build_onnx_file  # It imports the extra's packages.

    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic(path) as file:  # An unwritable path should fail before the slow part.
        onnx_file = build_onnx_file(network, metadata, int8_data)
        file.write(onnx_file.content)
    return ModelExport(
        path=path,
        checkpoint=checkpoint_path,
        size_bytes=len(onnx_file.content),
        probability_difference=onnx_file.probability_difference,
        int8=onnx_file.comparison,
        is_run_finished=metadata.is_run_finished,
    )


def _parse_output_path(output_path: str | os.PathLike[str]) -> Path:
    path = parse_local_path(output_path)
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise UsageError(f"--out (output_path in Python) is {path}, but must name a file that ends in .onnx.")
    return path
