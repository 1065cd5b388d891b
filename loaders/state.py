"""A loader's saved state: its position, and the settings that give that position a meaning."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from vidprep.dataset import Dataset
from vidprep.errors import UsageError, check_format_version
from vidprep.loaders.options import ClipOptions
from vidprep.loaders.plan import Planner
from vidprep.preprocessing.validation import validate_integer

STATE_VERSION = 1
_REQUIRED_KEYS = {"split", "clips", "seed", "train", "balanced", "epoch", "position"}
# States from vidprep 0.2.0 lack these keys. Its loaders always had these values.
_IMPLIED_SETTINGS = {
    "frames_per_segment": 1,
    "frame_gap_seconds": None,
    "crop": "multi_scale",
    "num_views": 1,
    "sample_weight": None,
}
_MISMATCH_DESCRIPTIONS = {"clips": "another dataset or protocol", "weights": "other values in its sample_weight column"}


class LoaderPosition(NamedTuple):
    epoch: int = 0
    # The number of clips consumed in that epoch, over all ranks.
    position: int = 0


def compute_plan_settings(data: Dataset, planner: Planner, options: ClipOptions) -> dict[str, Any]:
    """The JSON values that a state must match. `size` and `segments` are not among them, for progressive resizing."""
    checksums = data.index.rows["meta_crc32"][planner.rows]  # Each covers a clip's id and its frames.
    labels = data.index.rows["label"][planner.rows]
    return {
        "split": planner.split_name,
        "train": bool(planner.train),
        "clips": _hash_bytes(checksums.tobytes() + labels.tobytes()),
        "seed": int(options.seed),
        "balanced": bool(planner.balanced),
        "sample_weight": planner.weight_column,
        "weights": None if planner.weights is None else _hash_bytes(planner.weights.tobytes()),
        "frames_per_segment": int(options.frames_per_segment),
        "frame_gap_seconds": None if options.frame_gap_seconds is None else float(options.frame_gap_seconds),
        "crop": options.training_crop.describe(planner.get_frame_size(int(planner.rows[0]))),
        "num_views": int(options.num_views),
    }


def serialize_state(settings: Mapping[str, Any], position: LoaderPosition) -> dict[str, Any]:
    return {"format_version": STATE_VERSION, **settings, "epoch": position.epoch, "position": position.position}


def parse_state(state: Mapping[str, Any], settings: Mapping[str, Any]) -> LoaderPosition:
    """The position in `state`, which must be from a loader with these `settings`."""
    if not isinstance(state.get("format_version"), int) or not set(state) >= _REQUIRED_KEYS:
        raise UsageError("This is not the state of a ClipLoader. Pass the result of its state_dict().")
    check_format_version("This state", state["format_version"], STATE_VERSION)
    saved_settings = {**settings, **_IMPLIED_SETTINGS, **state}
    for key, value in settings.items():
        if saved_settings[key] != value:
            mismatch = _MISMATCH_DESCRIPTIONS.get(key, f"{key}={saved_settings[key]!r}, not {value!r}")
            raise UsageError(
                f"This state is from a loader with {mismatch}. Use the same settings, or start without the state."
            )
    validate_integer("epoch", state["epoch"], minimum=0)
    validate_integer("position", state["position"], minimum=0)
    return LoaderPosition(int(state["epoch"]), int(state["position"]))


def _hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
