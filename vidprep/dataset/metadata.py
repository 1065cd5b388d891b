"""metadata-HASH.json: the further columns of the user's list, with one value for each index row."""

import json
from collections.abc import Mapping, Sequence

# The values of each column, by its name.
type MetadataColumns = dict[str, list[str]]


def create_metadata_columns(row_metadata: Sequence[Mapping[str, str]]) -> MetadataColumns:
    """`[{"a": "1"}, {"b": "2"}]` gives `{"a": ["1", ""], "b": ["", "2"]}`."""
    names = sorted({name for metadata in row_metadata for name in metadata})
    return {name: [metadata.get(name, "") for metadata in row_metadata] for name in names}


def serialize_metadata_columns(columns: MetadataColumns) -> bytes:
    return json.dumps(columns, ensure_ascii=False, separators=(",", ":")).encode()


def parse_metadata_columns(data: bytes, names: Sequence[str], row_count: int) -> MetadataColumns:
    """Raises `ValueError` unless `data` has `row_count` strings for each of `names`."""
    columns = json.loads(data)
    if not isinstance(columns, dict) or list(columns) != list(names):
        raise ValueError("its columns are not those in dataset.json")
    for name, values in columns.items():
        if not isinstance(values, list) or len(values) != row_count or set(map(type, values)) != {str}:
            raise ValueError(f"the column {name!r} does not have {row_count:,} strings")
    return columns
