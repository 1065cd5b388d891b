"""Create loaders from an `InputSpec`, so that training, evaluation and prediction preprocess clips identically."""

from typing import Literal, TypedDict

import torch

from vidprep.dataset import Dataset
from vidprep.imports import is_import_path
from vidprep.inference import InputSpec
from vidprep.loaders import ClipDataset, ClipLoader
from vidprep.trainer.augmentation import create_augmentation, create_crop
from vidprep.trainer.config import Config
from vidprep.trainer.distributed import DistributedContext
from vidprep.trainer.optimiser import choose_input_dtype


class _PreprocessingArguments(TypedDict):
    segments: int
    frames_per_segment: int
    frame_gap_seconds: float | None
    size: int | tuple[int, int]
    sampling: Literal["full", "tsm"]
    stride: int | None
    layout: Literal["TCHW", "CTHW"]
    mean: tuple[float, ...]
    std: tuple[float, ...]


def _get_preprocessing_arguments(input_spec: InputSpec) -> _PreprocessingArguments:
    return {
        "segments": input_spec.segments,
        "frames_per_segment": input_spec.frames_per_segment,
        "frame_gap_seconds": input_spec.frame_gap_seconds,
        "size": input_spec.size,
        "sampling": input_spec.sampling,
        "stride": input_spec.stride,
        "layout": input_spec.layout,
        "mean": input_spec.mean,
        "std": input_spec.std,
    }


def create_training_loader(
    dataset: Dataset, input_spec: InputSpec, config: Config, distributed: DistributedContext
) -> ClipLoader:
    return ClipLoader(
        dataset,
        "train",
        config.batch_size // distributed.world_size,
        protocol=config.protocol,
        seed=config.seed,
        flip=config.flip,
        balanced=config.balanced,
        sample_weight=config.sample_weight,
        crop=create_crop(config),
        transform=create_augmentation(config.augment),
        dtype=choose_input_dtype(config, distributed.device),
        channels_last=not is_import_path(config.model),
        backend=config.backend,
        device=distributed.device,
        workers=config.workers,
        **_get_preprocessing_arguments(input_spec),
    )


def create_evaluation_loader(
    dataset: Dataset, split: str, input_spec: InputSpec, config: Config, device: torch.device
) -> ClipLoader:
    # Forward passes regroup the views, so this only sets the loader's granularity.
    batch_size = 8 if config.views in ("centre", "square", "stretch") else 1
    return ClipLoader(
        dataset,
        split,
        batch_size,
        protocol=config.protocol,
        train=False,
        flip=config.flip,
        views=config.views,
        channels_last=not is_import_path(config.model),
        backend=config.backend,
        device=device,
        workers=config.workers,
        **_get_preprocessing_arguments(input_spec),
    )


def create_evaluation_dataset(dataset: Dataset, split: str, input_spec: InputSpec, config: Config) -> ClipDataset:
    """The views of `create_evaluation_loader`, by index."""
    preprocessing = _get_preprocessing_arguments(input_spec)
    return ClipDataset(
        dataset, split, protocol=config.protocol, train=False, flip=config.flip, views=config.views, **preprocessing
    )
