"""A checkpoint as a `vidprep.inference.Model`."""

import math
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from vidprep.imports import is_import_path
from vidprep.inference import Model, TrainingData
from vidprep.manifests import RECIPES
from vidprep.trainer.checkpoint import Checkpoint, is_run_finished, load_checkpoint, resolve_checkpoint_path
from vidprep.trainer.concurrent_views import ConcurrentViews
from vidprep.trainer.distributed import select_device
from vidprep.trainer.forward_batches import count_views_per_pass, run_forward_pass


def load_torch_model(path: Path, *, factory: str | None, device: str | None) -> Model:
    """`path` is a .pt file or a run directory."""
    torch_device = select_device(device)
    checkpoint_path = resolve_checkpoint_path(path)
    checkpoint = load_checkpoint(checkpoint_path)
    network = checkpoint.model(factory).to(torch_device)
    view_bytes = math.prod(checkpoint.input_spec.view_shape) * torch.float32.itemsize
    views_per_pass = count_views_per_pass(view_bytes, torch_device)
    is_custom_network = is_import_path(factory or checkpoint.config.model)
    if torch_device.type == "cpu" and not is_custom_network:  # A custom network may not be thread-safe.
        network = ConcurrentViews(network)
        views_per_pass = network.views_per_pass

    def compute_logits(views: NDArray[np.float32]) -> NDArray[np.float64]:
        inputs = torch.from_numpy(views).to(torch_device)
        # Kernels are chosen by shape, so every pass has the shape that `eval` uses.
        if torch_device.type == "cuda" and len(views) < views_per_pass:
            inputs = torch.cat([inputs, inputs.new_zeros(views_per_pass - len(views), *views.shape[1:])])
        return run_forward_pass(network, inputs, len(views)).numpy()

    return Model(
        input_spec=checkpoint.input_spec,
        training_data=describe_training_data(checkpoint),
        compute_logits=compute_logits,
        views_per_pass=views_per_pass,
        is_run_finished=is_run_finished(checkpoint, checkpoint_path),
    )


def describe_training_data(checkpoint: Checkpoint) -> TrainingData:
    data = checkpoint.data
    recipe = RECIPES.get(data["dataset"])  # For a checkpoint of 0.2.0, which does not store the rules for mirroring.
    allows_flip = checkpoint.config.flip
    if allows_flip is None:
        allows_flip = data.get("allows_flip", bool(recipe and recipe.flip))
    has_flip_pairs = data.get("has_flip_pairs", bool(recipe and recipe.flip_pairs))
    seen_records = [*checkpoint.trained_on, *(checkpoint.selected_on or [])]
    return TrainingData(
        short_side=data["settings"]["short_side"],
        quality=data["settings"]["quality"],
        fps=data["settings"].get("fps"),
        clip_seconds=data["clip_seconds"],
        longest_seconds=data["longest_seconds"],
        allows_flipped_views=allows_flip and not has_flip_pairs,
        seen_hashes=frozenset(content_hash for _, _, content_hash in seen_records),
    )
