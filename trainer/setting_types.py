"""The pydantic types of `Config`'s fields. Each accepts a Python value, or text as it is typed in `key=value`."""

import os
import re
from collections.abc import Callable
from typing import Annotated, Any, Final

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic_core import PydanticCustomError

_AMBIGUOUS_NUMBER: Final = "ambiguous_number"


def _expect(expectation: str) -> WrapValidator:
    """Replace the message of the preceding validators with `expectation`, which completes "must be ..."."""

    def validate(value: object, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValueError as error:
            if isinstance(error, ValidationError) and error.errors()[0]["type"] == _AMBIGUOUS_NUMBER:
                raise
            raise PydanticCustomError("invalid_setting", expectation) from None

    return WrapValidator(validate)


def _convert_text(convert: Callable[[str], object]) -> BeforeValidator:
    return BeforeValidator(lambda value: convert(value) if isinstance(value, str) else value)


def _is_none(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.lower() in ("", "none", "null", "~"))


def _split_items(value: object) -> object:
    """`"10, 20"`, `"[10;20]"` and `"(10 20)"` all give `["10", "20"]`."""
    if _is_none(value):
        return ()
    if isinstance(value, str):
        return re.findall(r"[^\s,;\[\]()]+", value)
    return value


def _normalize_name(name: str) -> str:
    """`package.module:factory` is case-sensitive, and the built-in names are not."""
    return name if ":" in name else name.lower()


def _normalize_shift_pattern(value: object) -> str:
    """The P-TSM paper writes the pattern 1110 as [1,1,1,0]."""
    return re.sub(r"[\[\](),\s]", "", str(value))


def _parse_frame_size(value: object) -> object:
    """`"112"` stays one number. `"128x224"` and `"[128, 224]"` give a height and a width."""
    if not isinstance(value, str):
        return value
    sides = re.findall(r"[^\s,;\[\]()xX\N{MULTIPLICATION SIGN}]+", value)
    return sides[0] if len(sides) == 1 else sides


def _parse_number(text: str) -> float:
    """A decimal comma is accepted, as in 0,001, unless it could also be a thousands separator, as in 1,000."""
    if re.fullmatch(r"\+?[1-9]\d{0,2},\d{3}", text):
        raise PydanticCustomError(_AMBIGUOUS_NUMBER, "written without a comma, which is ambiguous here")
    return float(text.replace(",", "."))


LOWERCASE = _convert_text(str.lower)
UPPERCASE = _convert_text(str.upper)
_TEXT_AS_NONE = BeforeValidator(lambda value: None if _is_none(value) else value)

type Nullable[T] = Annotated[T | None, _TEXT_AS_NONE]
type Items[T] = Annotated[tuple[T, ...], BeforeValidator(_split_items)]

# pydantic's own parser would read "1.000" as 1, although it means 1000 in many locales.
_Integer = Annotated[int, _convert_text(int)]
_Number = Annotated[float, Field(allow_inf_nan=False), _convert_text(_parse_number)]

NonNegativeInteger = Annotated[_Integer, Field(ge=0), _expect("an integer of 0 or more")]
PositiveInteger = Annotated[_Integer, Field(gt=0), _expect("an integer of 1 or more")]
Seed = Annotated[_Integer, Field(ge=0, lt=2**64), _expect("an integer of 0 or more, and less than 2**64")]
NonNegativeNumber = Annotated[_Number, Field(ge=0), _expect("a number of 0 or more")]
PositiveNumber = Annotated[_Number, Field(gt=0), _expect("a number greater than 0")]
PositiveNumberOrNone = Annotated[Nullable[PositiveNumber], _expect("a number greater than 0, or none")]
ProperFraction = Annotated[_Number, Field(ge=0, lt=1), _expect("a number of 0 or more and less than 1")]
PositiveFraction = Annotated[_Number, Field(gt=0, le=1), _expect("a number greater than 0 and at most 1")]
Boolean = Annotated[bool, _expect("true or false")]
FrameSize = Annotated[
    PositiveInteger | tuple[PositiveInteger, PositiveInteger],
    BeforeValidator(_parse_frame_size),
    _expect("an integer of 1 or more, or a height and a width, as in 128x224"),
]

Name = Annotated[str, AfterValidator(_normalize_name)]
PathOrUrl = Annotated[str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)]
DeviceName = Annotated[str, BeforeValidator(str)]  # Also from a `torch.device`.
ShiftPattern = Annotated[Nullable[str], BeforeValidator(_normalize_shift_pattern)]
