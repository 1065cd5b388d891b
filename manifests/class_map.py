"""A class map renames classes. Several old names may have one new name."""

import csv
import unicodedata
from collections.abc import Mapping

from vidprep.errors import UsageError

_SYNTAX_HINT = 'Write it like fight=violent,calm=non-violent, and quote a pair that has a comma: "hit, then run=fight".'


def parse_class_map(text_or_mapping: str | Mapping[str, str]) -> dict[str, str]:
    """Return the new name of each old class name, from `OLD=NEW,OLD=NEW` or from a mapping."""
    if isinstance(text_or_mapping, str):
        pairs = _split_pairs(text_or_mapping)
    elif isinstance(text_or_mapping, Mapping):
        pairs = list(text_or_mapping.items())
    else:
        raise UsageError(f"class_map must be a string or a mapping of class names, got {text_or_mapping!r}.")
    class_map: dict[str, str] = {}
    for pair in pairs:
        if not all(isinstance(name, str) and name.strip() for name in pair):
            raise UsageError(f"The class map needs two class names in each pair, got {pair!r}. {_SYNTAX_HINT}")
        old_name, new_name = (unicodedata.normalize("NFC", name.strip()) for name in pair)
        if class_map.setdefault(old_name, new_name) != new_name:
            raise UsageError(
                f"The class map renames {old_name!r} to both {class_map[old_name]!r} and {new_name!r}. Keep one."
            )
    return class_map


def _split_pairs(text: str) -> list[tuple[str, str]]:
    try:
        cells = [cell for row in csv.reader(text.splitlines(), skipinitialspace=True) for cell in row if cell.strip()]
    except csv.Error as error:
        raise UsageError(f"The class map cannot be parsed: {error}. {_SYNTAX_HINT}") from None
    if not cells:
        raise UsageError(f"The class map {text!r} has no pair. {_SYNTAX_HINT}")
    pairs = []
    for cell in cells:
        if cell.count("=") != 1:
            raise UsageError(f"The class map has {cell.strip()!r}, which is not OLD=NEW. {_SYNTAX_HINT}")
        old_name, _, new_name = cell.partition("=")
        pairs.append((old_name, new_name))
    return pairs
