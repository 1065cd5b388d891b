"""Which clips of a dataset a loader reads."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vidprep.dataset import Dataset
from vidprep.errors import UsageError
from vidprep.manifests import UNLABELLED

ALL_CLIPS = "all"


class SplitRows(NamedTuple):
    # Such as "train", "train+val" or "all". It does not depend on the order of the splits.
    name: str
    # Index rows, in id order.
    rows: NDArray[np.int64]
    train: bool


def select_split_rows(data: Dataset, split: str | Sequence[str], protocol: str | None, train: bool | None) -> SplitRows:
    """The arguments are those of `ClipLoader`. The result has at least one row, and for training no unlabelled one."""
    split_names = _parse_split_names(split)
    name = "+".join(split_names)
    if split_names != [ALL_CLIPS]:
        rows = np.sort(np.concatenate([_get_nonempty_rows(data, split_name, protocol) for split_name in split_names]))
    elif protocol is None:
        rows = np.arange(len(data))
    else:
        rows = data.get_rows(None, protocol)
    if train is None:
        train = name == "train"
    if train:
        rows = rows[data.index.rows["label"][rows] != UNLABELLED]
        if len(rows) == 0:
            raise UsageError(
                f"No clip in the {name} split of {data.path} has a label, and training uses only labelled clips. "
                "Pass train=False, or choose another split."
            )
    return SplitRows(name, rows, train)


def _parse_split_names(split: str | Sequence[str]) -> list[str]:
    names = [split] if isinstance(split, str) else split
    if not isinstance(names, Sequence) or not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f"split is {split!r}, but must be a split's name, a list of names, or {ALL_CLIPS!r}.")
    if len(set(names)) < len(names) or (ALL_CLIPS in names and len(names) > 1):
        raise UsageError(f"split is {split!r}, which includes some clips twice. Name each split once.")
    return sorted(names)


def _get_nonempty_rows(data: Dataset, split: str, protocol: str | None) -> NDArray[np.int64]:
    rows = data.get_rows(split, protocol)
    if len(rows) == 0:
        raise UsageError(f"The {split} split of {data.path} is empty. `vidprep info` lists the other splits.")
    return rows
