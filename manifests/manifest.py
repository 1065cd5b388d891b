"""A manifest is a protocol stored as CSV. This module reads and writes manifests, and computes their fingerprints."""

import hashlib
import json
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from vidprep.errors import UsageError, check_format_version
from vidprep.manifests.recipe import SPLIT_ALIASES, UNLABELLED
from vidprep.manifests.tables import RowError, create_row_error, read_table, write_table

FORMAT_VERSION = 1
# The version is a column, because most CSV readers cannot skip a line above the header.
COLUMNS = ("id", "label", "split", "group", "class", "format_version")
# The optional column `content` follows them. Without its prefix, a spreadsheet would read some hashes as numbers.
_CONTENT_PREFIX = "sha256:"
_CONTENT_CELL = re.compile(_CONTENT_PREFIX + "[0-9a-f]{16}")
# `int` raises an error for a string of thousands of digits.
_MAX_VERSION_DIGITS = 9


class ManifestRow(NamedTuple):
    line_number: int
    id: str
    # None if the cell is empty, which puts the clip in no split.
    split: str | None
    # Each of these is empty if the manifest does not give it.
    label: str
    class_name: str
    # As in `Clip.content`.
    content: str = ""


def write_manifest(
    splits: Mapping[str, str],
    labels: Mapping[str, int],
    groups: Mapping[str, str],
    get_class_name: Callable[[str], str],
    contents: Mapping[str, str] | None = None,
) -> bytes:
    """Without `contents`, the result has the columns that vidprep 0.2 wrote."""

    def create_row(clip_id: str) -> tuple[str | int, ...]:
        row = (clip_id, labels[clip_id], splits[clip_id], groups[clip_id], get_class_name(clip_id), FORMAT_VERSION)
        return row if contents is None else (*row, _CONTENT_PREFIX + contents[clip_id])

    return write_table(COLUMNS if contents is None else (*COLUMNS, "content"), map(create_row, sorted(splits)))


def read_manifest(data: bytes, file_name: str) -> list[ManifestRow]:
    """Parse a manifest. Only the columns `id` and `split` are required."""
    rows = []
    row_errors: list[RowError] = []
    for line_number, cells in read_table(data, file_name, ("id", "split")):
        version = cells.get("format_version", "").strip()[:_MAX_VERSION_DIGITS]
        if version.isdecimal():
            check_format_version(file_name, int(version), FORMAT_VERSION)
        split = cells["split"].strip().lower()
        if split and split not in SPLIT_ALIASES:
            row_errors.append((line_number, f"its split is {cells['split']!r}, not train, val or test"))
        label = cells.get("label", "").strip().removesuffix(".0")  # pandas may write the label 1 as 1.0.
        class_name = cells.get("class", "").strip()
        content_cell = cells.get("content", "").strip().lower()
        content = content_cell.removeprefix(_CONTENT_PREFIX) if _CONTENT_CELL.fullmatch(content_cell) else ""
        rows.append(ManifestRow(line_number, cells["id"], SPLIT_ALIASES.get(split), label, class_name, content))
    if row_errors:
        raise create_row_error(file_name, row_errors)
    if not any(row.split for row in rows):
        raise UsageError(f"{file_name} puts no clip in a split. Add a row of id and split for each clip.")
    return rows


def match_rows(
    rows: Sequence[ManifestRow], file_name: str, classes: Sequence[str], labels: Mapping[str, int]
) -> tuple[dict[str, str], list[ManifestRow]]:
    """Return the split of each clip id, and the rows that match no single clip.

    An id may differ from the dataset's in case, in its path separator and by a file extension. A row that changes a
    clip's label, or contradicts an earlier row, raises `UsageError`.
    """
    first_rows: dict[str, ManifestRow] = {}
    unmatched_rows = []
    row_errors: list[RowError] = []
    for row, matched_id in _find_clip_ids(rows, labels):
        if matched_id is None:
            unmatched_rows.append(row)
            continue
        label = labels[matched_id]
        class_name = "" if label == UNLABELLED else classes[label]
        if conflicting_label := _find_conflicting_label(row, label, class_name):
            cause = f"{matched_id} has the label {label} ({class_name}), not {conflicting_label!r}"
            row_errors.append((row.line_number, f"{cause}; a manifest cannot change labels"))
            continue
        first_row = first_rows.setdefault(matched_id, row)
        if first_row.split != row.split:
            row_errors.append((row.line_number, f"line {first_row.line_number} puts {matched_id} in another split"))
    if row_errors:
        raise create_row_error(file_name, row_errors)
    return {clip_id: row.split for clip_id, row in first_rows.items() if row.split}, unmatched_rows


def find_content_mismatches(rows: Sequence[ManifestRow], contents: Mapping[str, str]) -> list[str]:
    """Return the sorted ids of the clips for which a manifest's row gives another content than `contents` does."""
    matches = _find_clip_ids([row for row in rows if row.content], contents)
    return sorted({clip_id for row, clip_id in matches if clip_id and contents[clip_id] != row.content})


def _find_clip_ids(rows: Sequence[ManifestRow], clip_ids: Collection[str]) -> Iterator[tuple[ManifestRow, str | None]]:
    """Yield each row with the id of the clip that it names, which is None unless there is exactly one."""
    ids_by_normalized_id = defaultdict(list)
    if any(row.id not in clip_ids for row in rows):
        for clip_id in clip_ids:
            ids_by_normalized_id[_normalize_id(clip_id)].append(clip_id)
    for row in rows:
        if row.id in clip_ids:
            yield row, row.id
            continue
        normalized_id = _normalize_id(row.id)
        without_extension, _ = posixpath.splitext(normalized_id)
        candidates = ids_by_normalized_id.get(normalized_id) or ids_by_normalized_id.get(without_extension, [])
        yield row, candidates[0] if len(candidates) == 1 else None


def _normalize_id(clip_id: str) -> str:
    return unicodedata.normalize("NFC", clip_id).strip().replace("\\", "/").casefold()


def _find_conflicting_label(row: ManifestRow, label: int, class_name: str) -> str | None:
    """Return the cell of `row` that contradicts the clip's label, if any. `row.label` may be a number or a name."""
    if row.class_name.casefold() not in ("", class_name.casefold()):
        return row.class_name
    if row.label.casefold() not in ("", str(label), class_name.casefold()):
        return row.label
    return None


def is_truncated_or_corrupt(actual: bytes, expected: bytes) -> bool:
    """Whether `actual` is a prefix of `expected` or differs from it in one byte, which a deliberate edit would not."""
    if len(actual) == len(expected):
        return (
            sum(actual_byte != expected_byte for actual_byte, expected_byte in zip(actual, expected, strict=True)) == 1
        )
    # An editor may remove the final newline, which is not a truncation.
    return len(actual) < len(expected) - 1 and expected.startswith(actual)


def compute_fingerprint(rows: Iterable[tuple[str, str, str]]) -> str:
    """Hash (id, class name, split) rows. The result does not depend on their order."""
    text = json.dumps(sorted(rows), ensure_ascii=False, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:16]
