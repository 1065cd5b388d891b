"""The clips on which an int8 model is calibrated, and those on which it is compared with float32."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from vidprep.dataset import Dataset
from vidprep.errors import UsageError
from vidprep.inference import Model
from vidprep.inference.model import compute_probabilities
from vidprep.loaders import VIEWS
from vidprep.manifests import UNLABELLED
from vidprep.progress import track_progress
from vidprep.scores import Metrics, SplitScores, resolve_positive_class
from vidprep.trainer.checkpoint import Checkpoint
from vidprep.trainer.class_matching import match_classes
from vidprep.trainer.data_summary import list_held_out_splits
from vidprep.trainer.evaluate import compute_split_metrics, find_split_leaks, find_training_protocol
from vidprep.trainer.loading import create_evaluation_dataset

_MAX_CALIBRATION_CLIPS = 64


@dataclass(frozen=True, kw_only=True)
class Int8Comparison:
    """The accuracy of an exported model before and after its conversion to int8.

    Attributes:
        protocol: The protocol that the model was trained with.
        calibration_clip_ids: The training clips on which the ranges of the feature maps were measured.
        split: The split that was scored. It is `train` only if the run has no held-out clips to score.
        views: The views that were averaged for each clip.
        float32: The metrics before the conversion.
        int8: The metrics after it.
        changed_clip_count: The number of clips whose most probable class differs.
    """

    protocol: str
    calibration_clip_ids: list[str]
    split: str
    views: str
    float32: Metrics
    int8: Metrics
    changed_clip_count: int


class Int8Data:
    """The constructor validates `dataset`, so that a wrong one is refused before the slow part of an export."""

    def __init__(self, checkpoint: Checkpoint, dataset: Dataset, show_progress: bool) -> None:
        self._checkpoint = checkpoint
        self._dataset = dataset
        self._show_progress = show_progress
        self._protocol, self._calibration_ids = _select_calibration_clips(checkpoint, dataset)
        self._dataset_classes = match_classes(checkpoint.classes, dataset.classes, {}, "The model").dataset_classes
        self._split = _choose_split(checkpoint, dataset, self._protocol)
        self._leaked_ids = find_split_leaks(checkpoint, dataset, self._split, self._protocol)
        views = checkpoint.config.views
        has_larger_crops = views in VIEWS and VIEWS[views].fit == "full"
        self._config = replace(checkpoint.config, protocol=self._protocol, views="3crop" if has_larger_crops else views)

    def iterate_calibration_views(self) -> Iterator[NDArray[np.float32]]:
        """One view of each calibration clip."""
        for number, (_, views) in enumerate(self._iterate_clips("train", self._calibration_ids, "Calibrating")):
            yield views[number % len(views)]

    def compare_models(self, float_model: Model, int8_model: Model) -> Int8Comparison:
        float_scores = self._score_split(float_model, "float32")
        int8_scores = self._score_split(int8_model, "int8")
        is_changed = float_scores.probabilities.argmax(1) != int8_scores.probabilities.argmax(1)
        return Int8Comparison(
            protocol=self._protocol,
            calibration_clip_ids=self._calibration_ids,
            split=self._split,
            views=self._config.views,
            float32=self._compute_metrics(float_scores),
            int8=self._compute_metrics(int8_scores),
            changed_clip_count=int(is_changed.sum()),
        )

    def _iterate_clips(self, split: str, clip_ids: list[str], title: str) -> Iterator[tuple[str, NDArray[np.float32]]]:
        """Each clip's id and views [V, ...]."""
        samples = create_evaluation_dataset(self._dataset, split, self._checkpoint.input_spec, self._config)
        split_ids = sorted(clip.id for clip in self._dataset.clips(split, protocol=self._protocol))
        indices = {clip_id: index for index, clip_id in enumerate(split_ids)}
        for clip_id in track_progress(clip_ids, title, unit="clip", total=len(clip_ids), enabled=self._show_progress):
            sample = samples[indices[clip_id]]
            assert sample["id"] == clip_id
            video = sample["video"].contiguous().numpy()
            yield clip_id, video if video.ndim == 5 else video[None]

    def _score_split(self, model: Model, precision: str) -> SplitScores:
        classes = self._checkpoint.classes
        clips = [clip for clip in self._dataset.clips(self._split, protocol=self._protocol) if clip.label != UNLABELLED]
        clip_ids = [clip.id for clip in clips]
        clip_views = self._iterate_clips(self._split, clip_ids, f"Scoring {self._split} in {precision}")
        return SplitScores(
            classes,
            clip_ids=clip_ids,
            labels=np.array([classes.index(self._dataset_classes[clip.label]) for clip in clips]),
            probabilities=np.array([probabilities for _, probabilities in compute_probabilities(model, clip_views)]),
            is_leaked=np.zeros(len(clips), bool),
        )

    def _compute_metrics(self, scores: SplitScores) -> Metrics:
        scores.mark_leaked_clips(self._leaked_ids)
        positive_class = resolve_positive_class(self._checkpoint.classes, None)
        return compute_split_metrics(
            scores, self._checkpoint, self._dataset, self._split, self._protocol, positive_class
        )


def _select_calibration_clips(checkpoint: Checkpoint, dataset: Dataset) -> tuple[str, list[str]]:
    """The run's protocol, and a fixed random sample of its training clips that the model has trained on."""
    protocol = find_training_protocol(checkpoint, dataset)
    trained_hashes = {content_hash for _, _, content_hash in checkpoint.trained_on}
    clips = dataset.clips("train", protocol=protocol) if protocol else []
    trained_clips = [clip for clip in clips if clip.content in trained_hashes]
    if not protocol or not trained_clips:
        raise UsageError(
            f"--int8 calibrates on the model's training clips, from the protocol {checkpoint.data['protocol']} of a "
            f"{checkpoint.data['dataset']} dataset, but --data has none of them. Name the dataset that it trained on."
        )
    # Each class gets an equal share. Ranges from mostly calm clips would clip the features of the rare incidents.
    ids_by_label = defaultdict(list)
    for index in np.random.default_rng(0).permutation(len(trained_clips)):
        ids_by_label[trained_clips[index].label].append(trained_clips[index].id)
    interleaved_ids = [clip_id for ids in zip_longest(*ids_by_label.values()) for clip_id in ids if clip_id is not None]
    return protocol, sorted(interleaved_ids[:_MAX_CALIBRATION_CLIPS])


def _choose_split(checkpoint: Checkpoint, dataset: Dataset, protocol: str) -> str:
    """As for `eval`, except that a run with test=false keeps its test clips unscored."""
    held_out_splits = list_held_out_splits(dataset, protocol)
    if "test" in held_out_splits and checkpoint.config.test:
        return "test"
    return "val" if "val" in held_out_splits else "train"
