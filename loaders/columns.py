"""A dataset's metadata columns, as sample weights and as fields of a batch."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vidprep.dataset import Dataset
from vidprep.errors import UsageError

# Names of columns, or a mapping from each name to `str`, `int` or `float`.
Fields = Sequence[str] | Mapping[str, type]

_RESERVED_FIELD_NAMES = ("video", "label", "id")
_TENSOR_DTYPES: dict[type, torch.dtype] = {int: torch.int64, float: torch.float32}
_NUMBER_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?")
# Such as 1,200 and 1.200. Each is 1200 or 1.2, depending on the locale that wrote it.
_AMBIGUOUS_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}(?P<separator>[.,])\d{3}")
_DECIMAL_COMMA_PATTERN = re.compile(r"[+-]?[\d.\s]*,\d+")
# Such as 1,200.5, 1.200,5 and 1 200, in which the thousands separator is certain unless the number is ambiguous.
_GROUPED_PATTERN = re.compile(
    r"[+-]?[1-9]\d{0,2}(?P<separator>[.,'\s])\d{3}((?P=separator)\d{3})*((?!(?P=separator))[.,]\d+)?"
)
_MAX_INTEGER = torch.iinfo(torch.int64).max
_MAX_FLOAT = torch.finfo(torch.float32).max


class FieldColumns:
    """The values of the columns in `fields`, for the clips in `rows`."""

    def __init__(self, data: Dataset, fields: Fields, rows: NDArray[np.int64]) -> None:
        self._types = _parse_field_types(fields)
        self._rows = rows
        self._values = {
            name: _read_column(data, name, value_type, rows, option="fields")
            for name, value_type in self._types.items()
        }

    def get_sample_fields(self, row: int) -> dict[str, Any]:
        return {name: values[np.searchsorted(self._rows, row)] for name, values in self._values.items()}

    def get_batch_fields(self, rows: Sequence[int]) -> dict[str, list[str] | torch.Tensor]:
        """Text is a list, and numbers are a tensor on the CPU."""
        fields: dict[str, list[str] | torch.Tensor] = {}
        for name, values in self._values.items():
            batch_values = [values[index] for index in np.searchsorted(self._rows, rows)]
            dtype = _TENSOR_DTYPES.get(self._types[name])
            fields[name] = batch_values if dtype is None else torch.tensor(batch_values, dtype=dtype, device="cpu")
        return fields


def read_sample_weights(data: Dataset, column: str, rows: NDArray[np.int64]) -> NDArray[np.float64]:
    """The weight of each of `rows`. None is negative, and at least one is positive."""
    if not isinstance(column, str):
        raise UsageError(
            f"sample_weight must be the name of a metadata column, but its type is {type(column).__name__}."
        )
    weights = np.array(_read_column(data, column, float, rows, option="sample_weight"))
    if weights.min() < 0:
        clip_id = data.index.get_id(int(rows[weights.argmin()]))
        raise UsageError(
            f"sample_weight: the clip {clip_id!r} has {weights.min():g} in the column {column!r}, but a weight must be "
            "0 or more. Correct the list, and build again."
        )
    if not weights.any():
        raise UsageError(
            f"sample_weight: every clip of the loader has 0 in the column {column!r}, but at least one weight must be "
            "positive. Correct the list, and build again."
        )
    return weights


def _parse_field_types(fields: Fields) -> dict[str, type]:
    is_collection = isinstance(fields, Sequence | Mapping) and not isinstance(fields, str)
    if not is_collection or not all(isinstance(name, str) for name in fields):
        raise UsageError(f"fields is {fields!r}, but must be like ['camera'] or {{'camera': str, 'score': float}}.")
    types: dict[str, type] = dict(fields) if isinstance(fields, Mapping) else dict.fromkeys(fields, str)
    for name, value_type in types.items():
        if name in _RESERVED_FIELD_NAMES:
            raise UsageError(f"fields has {name!r}, which every batch already has. Omit it, or rename the column.")
        if value_type not in (str, int, float):
            raise UsageError(f"fields gives {name!r} the type {value_type!r}, but it must be str, int or float.")
    return types


def _read_column(data: Dataset, name: str, value_type: type, rows: NDArray[np.int64], option: str) -> list[Any]:
    """The value of each of `rows`. Other clips' cells are not checked. Errors start with the name of `option`."""
    try:
        cells = data.get_metadata_column(name)
    except UsageError as error:
        raise UsageError(f"{option}: {error}") from error
    has_decimal_commas = value_type is not str and any(map(_has_decimal_comma, cells))
    values = []
    for row in rows.tolist():
        try:
            values.append(
                cells[row] if value_type is str else _parse_number(cells[row], value_type, has_decimal_commas)
            )
        except ValueError as error:
            raise UsageError(
                f"{option}: the clip {data.index.get_id(row)!r} has {cells[row]!r} in the column {name!r}, which "
                f"{error}. Correct the list, and build again."
            ) from None
    return values


def _has_decimal_comma(text: str) -> bool:
    return bool(_DECIMAL_COMMA_PATTERN.fullmatch(text)) and not _AMBIGUOUS_PATTERN.fullmatch(text)


def _parse_number(text: str, number_type: type, has_decimal_commas: bool) -> int | float:
    """`0.5`, `0,5`, `5E-01` and `50%` are the same number. A `ValueError` has a clause that can follow "which"."""
    digits = text.removesuffix("%").strip()
    if ambiguous := _AMBIGUOUS_PATTERN.fullmatch(digits):
        # It is a decimal fraction if the rest of its column uses the same decimal separator.
        separator = ambiguous["separator"]
        if separator != ("," if has_decimal_commas else "."):
            raise ValueError(f"could mean {digits.replace(separator, '')} or {digits.replace(separator, '.')}")
    elif grouped := _GROUPED_PATTERN.fullmatch(digits):
        digits = digits.replace(grouped["separator"], "")
    digits = digits.replace(",", ".")
    if not _NUMBER_PATTERN.fullmatch(digits):
        raise ValueError("is not a number")
    number = Decimal(digits) / 100 if text.endswith("%") else Decimal(digits)
    if abs(number) > (_MAX_INTEGER if number_type is int else _MAX_FLOAT):
        raise ValueError(f"is too large for {_TENSOR_DTYPES[number_type]}")
    if number_type is float:
        return float(number)
    if number != int(number):
        raise ValueError("is not an integer")
    return int(number)
