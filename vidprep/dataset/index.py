"""The index: one fixed-size row for each clip, in id order, so that it opens without parsing."""

import io
import itertools
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

SPLIT_CODES = {None: 0, "train": 1, "val": 2, "test": 3}
# How many hexadecimal digits of a source's SHA-256 the column "content" holds.
CONTENT_HASH_DIGITS = 16
ROW_DTYPE = np.dtype(
    [
        ("label", "<i4"),
        ("group", "<u4"),
        ("num_frames", "<u4"),
        ("width", "<u2"),
        ("height", "<u2"),
        ("fps", "<f8"),
        ("shard", "<u4"),
        ("offset", "<u8"),
        ("size", "<u8"),
        ("meta_offset", "<u8"),
        ("meta_size", "<u4"),
        ("meta_crc32", "<u4"),
        ("content", "<u8"),
    ]
)


class IndexRow(NamedTuple):
    """One row as Python values, in the order of `ROW_DTYPE`."""

    label: int
    # The row of the group's first clip.
    group: int
    num_frames: int
    width: int
    height: int
    # 0 if unknown.
    fps: float
    shard: int
    offset: int
    size: int
    meta_offset: int
    meta_size: int
    meta_crc32: int
    # The first 8 bytes of the source file's SHA-256.
    content: int


@dataclass(frozen=True)
class Index:
    rows: NDArray[Any]
    # The ids in UTF-8, concatenated. The id of row N runs from id_bounds[N] up to id_bounds[N + 1].
    id_bytes: bytes
    id_bounds: NDArray[np.int64]
    # [protocol, row]: the code of a clip's split. Protocols are in the order of dataset.json.
    splits: NDArray[np.uint8]

    @classmethod
    def from_rows(cls, clip_ids: Sequence[str], rows: Sequence[IndexRow]) -> Self:
        """An index with no protocols yet."""
        encoded_ids = [clip_id.encode() for clip_id in clip_ids]
        id_bounds = np.cumsum([0, *map(len, encoded_ids)], dtype="<i8")
        return cls(np.array(rows, ROW_DTYPE), b"".join(encoded_ids), id_bounds, np.zeros((0, len(rows)), np.uint8))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Raises `ValueError` unless `data` holds an index's arrays."""
        try:
            with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
                if sum(member.file_size for member in arrays.zip.infolist()) > len(data):
                    raise ValueError("it is compressed")
                return cls(arrays["rows"], arrays["id_bytes"].tobytes(), arrays["id_bounds"], arrays["splits"])
        except Exception as error:  # NumPy and zipfile raise about a dozen types.
            raise ValueError(f"its arrays cannot be read: {error}") from error

    def to_bytes(self) -> bytes:
        file = io.BytesIO()
        id_bytes = np.frombuffer(self.id_bytes, np.uint8)
        np.savez(file, rows=self.rows, id_bytes=id_bytes, id_bounds=self.id_bounds, splits=self.splits)
        return file.getvalue()

    def __len__(self) -> int:
        return len(self.rows)

    def get_row(self, row: int) -> IndexRow:
        return IndexRow._make(self.rows.item(row))

    def get_id(self, row: int) -> str:
        return self.id_bytes[self.id_bounds[row] : self.id_bounds[row + 1]].decode()

    def iterate_ids(self) -> Iterator[str]:
        return (self.id_bytes[start:end].decode() for start, end in itertools.pairwise(self.id_bounds.tolist()))

    def get_contents(self) -> dict[str, str]:
        """`Clip.content`, by id."""
        contents = zip(self.iterate_ids(), self.rows["content"].tolist(), strict=True)
        return {clip_id: f"{content:016x}" for clip_id, content in contents}

    def find_row(self, clip_id: str) -> int | None:
        row = bisect_left(range(len(self)), clip_id, key=self.get_id)
        return row if row < len(self) and self.get_id(row) == clip_id else None

    def validate(self, class_count: int, protocol_count: int, shard_sizes: Sequence[int]) -> None:
        """Raises `ValueError` unless every row stays within the dataset."""
        row_count = self.rows.size
        layouts = [(array.dtype, array.shape) for array in (self.rows, self.id_bounds, self.splits)]
        expected_layouts = [
            (ROW_DTYPE, (row_count,)),
            (np.dtype("<i8"), (row_count + 1,)),
            (np.uint8, (protocol_count, row_count)),
        ]
        if layouts != expected_layouts or not row_count:
            raise ValueError("its arrays have the wrong types or shapes")
        self._validate_ids()
        valid_values = {"label": range(-1, class_count), "group": range(row_count), "shard": range(len(shard_sizes))}
        valid_values |= dict.fromkeys(("num_frames", "width", "height"), range(1, 2**32))
        for column, values in valid_values.items():
            if int(self.rows[column].min()) not in values or int(self.rows[column].max()) not in values:
                raise ValueError(f"a clip's {column} is out of range")
        shard_ends = np.array(shard_sizes, np.uint64)[self.rows["shard"]]
        for offset_column, size_column in (("offset", "size"), ("meta_offset", "meta_size")):
            offsets, sizes = self.rows[offset_column], self.rows[size_column]
            if ((offsets > shard_ends) | (sizes > shard_ends - offsets)).any():  # Their sum could overflow.
                raise ValueError("a clip lies outside its shard")
        if self.splits.max(initial=0) >= len(SPLIT_CODES):
            raise ValueError("a clip's split is out of range")

    def _validate_ids(self) -> None:
        starts, ends = self.id_bounds[:-1], self.id_bounds[1:]
        if starts[0] != 0 or ends[-1] != len(self.id_bytes) or (ends <= starts).any():
            raise ValueError("its ids overlap")
        self.id_bytes.decode()  # UnicodeDecodeError is a ValueError.
        # In UTF-8, a byte that continues a character starts with the bits 10.
        if (np.frombuffer(self.id_bytes, np.uint8)[starts] >> 6 == 0b10).any():
            raise ValueError("an id starts in the middle of a character")
