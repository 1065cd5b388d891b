"""Open a model's file with the library that runs it."""

import os
from pathlib import Path

from vidprep.errors import UsageError
from vidprep.inference.model import Model
from vidprep.inference.onnx_model import load_onnx_model
from vidprep.media import is_stream_source
from vidprep.sources import VIDEO_SUFFIX


def validate_model_path(path: str | os.PathLike[str]) -> None:
    """Refuse a source in the model's position, which means that the arguments are in the wrong order."""
    usage = "Name the checkpoint first, as in: vidprep predict RUN VIDEO"
    if is_stream_source(os.fspath(path)):  # The message omits it, because it may have a password.
        raise UsageError(f"The model must be a local path, not a URL or -. {usage}")
    if VIDEO_SUFFIX.search(Path(path).name) and Path(path).expanduser().is_file():
        raise UsageError(f"{path} is a video. {usage}")


def load_model(path: str | os.PathLike[str], *, factory: str | None = None, device: str | None = None) -> Model:
    """Open a run directory, a .pt or an .onnx file. `factory` is the `package.module:factory` of a custom network."""
    validate_model_path(path)
    model_path = Path(path).expanduser()
    if model_path.suffix.lower() == ".onnx" and not model_path.is_dir():
        return load_onnx_model(model_path, factory=factory, device=device)
    # This is the only import of torch in this package, and it runs only for a checkpoint.
    from vidprep.trainer.torch_model import load_torch_model

    return load_torch_model(model_path, factory=factory, device=device)
