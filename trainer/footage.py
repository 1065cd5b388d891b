"""Recognise the footage that a model has trained on in another dataset, even as an edited copy."""

import base64
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TypedDict

from vidprep.dataset import Dataset
from vidprep.duplicates import create_excerpt, find_copies, is_current_signature, iterate_signatures
from vidprep.manifests import RECIPES


class FootageRecord(TypedDict):
    """A training clip's `content` hash, and an excerpt of its audit `signature` in base64."""

    content: str
    signature: str


def is_audited(dataset: Dataset) -> bool:
    """Whether the build computed signatures, and searched them for shared footage."""
    recipe = RECIPES.get(dataset.description["dataset"])
    return recipe is None or recipe.audit


def list_training_footage(dataset: Dataset, protocol: str) -> list[FootageRecord]:
    if not is_audited(dataset):
        return []
    rows: list[int] = dataset.get_rows("train", protocol).tolist()
    clips_by_row = dict(zip(rows, dataset.clips("train", protocol=protocol), strict=True))
    return [
        FootageRecord(content=clips_by_row[row].content, signature=base64.b64encode(create_excerpt(signature)).decode())
        for row, signature in iterate_signatures(dataset, rows)
    ]


def merge_footage(*record_lists: Iterable[FootageRecord]) -> list[FootageRecord]:
    """The union, in order of first occurrence."""
    unique_records = {
        (record["content"], record["signature"]): record for records in record_lists for record in records
    }
    return list(unique_records.values())


def find_copied_ids(footage: Sequence[FootageRecord], dataset: Dataset, split: str, protocol: str) -> set[str]:
    """The ids of the clips of `split` that match `footage`."""
    # The dataset's own audit has already grouped the files that are in it.
    dataset_hashes = {clip.content for clip in dataset.clips()}
    excerpts = [base64.b64decode(record["signature"]) for record in footage if record["content"] not in dataset_hashes]
    excerpt_readers = [partial(bytes, excerpt) for excerpt in excerpts if is_current_signature(excerpt)]
    if not excerpt_readers or not is_audited(dataset):
        return set()
    signatures = dict(iterate_signatures(dataset, dataset.get_rows(split, protocol).tolist()))
    rows = list(signatures)
    copied_indices = find_copies([partial(bytes, signature) for signature in signatures.values()], excerpt_readers)
    return {dataset.index.get_id(rows[index]) for index in copied_indices}
