"""The options that all loaders share: those of preprocessing, and those that need a dataset or torch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from vidprep.preprocessing import PreprocessingOptions
from vidprep.preprocessing.validation import validate_choice, validate_integer

Transform = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True, kw_only=True)
class ClipOptions(PreprocessingOptions):
    """Validated options. The docstring of `ClipLoader` describes each field."""

    seed: int = 0
    protocol: str | None = None
    train: bool | None = None
    flip: bool | None = None
    dtype: torch.dtype = torch.float32
    transform: Transform | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_integer("seed", self.seed, minimum=0)
        validate_choice("dtype", self.dtype, (torch.float32, torch.float16, torch.bfloat16, torch.uint8))
