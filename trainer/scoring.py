"""Run a model over a split, and record what makes its score less than held out."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vidprep.dataset import Dataset
from vidprep.loaders import ClipLoader
from vidprep.manifests import UNLABELLED
from vidprep.progress import track_progress
from vidprep.scores import Metrics, SplitScores
from vidprep.trainer.distributed import DistributedContext
from vidprep.trainer.footage import is_audited
from vidprep.trainer.forward_batches import compute_probabilities
from vidprep.trainer.lineage import ClipRecord, find_leaked_ids


class _ClipScore(NamedTuple):
    clip_id: str
    label: int
    probabilities: NDArray[np.float64]


def add_score_caveats(
    metrics: Metrics, selected_on: Sequence[ClipRecord], dataset: Dataset, split: str, protocol: str
) -> None:
    """Set `selection_clips` and `audited`. `selected_on` are the clips on which the scored epoch was chosen."""
    if selection_ids := find_leaked_ids(selected_on, dataset, split, protocol):
        metrics["selection_clips"] = len(selection_ids)
    if not is_audited(dataset):
        metrics["audited"] = False


def score_split(
    model: torch.nn.Module,
    classes: Sequence[str],
    loader: ClipLoader,
    distributed: DistributedContext,
    show_progress: bool,
    dataset_classes: Sequence[str] | None = None,
) -> SplitScores:
    """Ranks take different numbers of steps here, so `model` must not be wrapped in DistributedDataParallel.

    The dataset's classes, or the `dataset_classes` that rename them, are matched to the model's `classes` by name.
    """
    model.eval()
    dataset_classes = dataset_classes or loader.classes
    model_labels = {dataset_label: list(classes).index(name) for dataset_label, name in enumerate(dataset_classes)}
    model_labels[UNLABELLED] = UNLABELLED

    def iterate_clips() -> Iterator[tuple[tuple[str, int], torch.Tensor]]:
        title = f"Scoring {loader.split}"
        is_bar_enabled = show_progress and distributed.is_primary
        for batch in track_progress(loader, title, unit="batch", total=len(loader), enabled=is_bar_enabled):
            has_view_axis = batch["video"].ndim == 6
            video = batch["video"] if has_view_axis else batch["video"][:, None]
            for clip_id, label, views in zip(batch["id"], batch["label"].tolist(), video, strict=True):
                yield (clip_id, model_labels[label]), views

    local_scores = [
        _ClipScore(clip_id, label, probabilities)
        for (clip_id, label), probabilities in compute_probabilities(model, iterate_clips(), distributed.device)
    ]
    scores = [score for rank_scores in distributed.gather_objects(local_scores) for score in rank_scores]
    scores.sort(key=lambda score: score.clip_id)
    return SplitScores(
        classes,
        clip_ids=[score.clip_id for score in scores],
        labels=np.array([score.label for score in scores]),
        probabilities=np.stack([score.probabilities for score in scores]),
        is_leaked=np.zeros(len(scores), bool),
    )
