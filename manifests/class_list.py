"""Read a file of class names, such as MMAction2's label_map.txt, TSM's category.txt or UCF101's classInd.txt."""

import re
from collections import Counter
from typing import NamedTuple

from vidprep.errors import UsageError
from vidprep.manifests.lists import read_list_lines
from vidprep.manifests.tables import clean_cell, unquote_cell

_NUMBERED_LINE = re.compile(r"(?P<number>[0-9]{1,9})[\s,;:]+(?P<name>.+)")
_CLASS_FILE_NAME = re.compile(r"(classes|class_?ind|class_?names|categor(y|ies)|label_?map(_\w+)?|label_?names)\.txt$")


class ClassList(NamedTuple):
    # In label order.
    names: list[str]
    # The number by which a list refers to the first class.
    first_number: int = 0


def is_class_file_name(file_name: str) -> bool:
    return bool(_CLASS_FILE_NAME.search(re.sub(r"[ -]", "_", file_name.lower())))


def read_class_list(data: bytes, file_name: str) -> ClassList:
    """Each line is `NAME`. Or each is `NUMBER NAME`, with consecutive numbers from 0 or from 1, in any order."""
    lines = [line for _, line in read_list_lines(data, file_name)]
    if not lines:
        raise UsageError(f"{file_name} names no class. Write one name on each line.")
    first_number = 0
    matches = [match for line in lines if (match := _NUMBERED_LINE.fullmatch(line))]
    if len(matches) == len(lines):
        name_by_number = {int(match["number"]): match["name"] for match in matches}
        first_number = min(name_by_number)
        expected_numbers = list(range(first_number, first_number + len(lines)))
        if first_number > 1 or sorted(name_by_number) != expected_numbers:
            raise UsageError(f"The numbers in {file_name} must be consecutive, from 0 or from 1. Or omit them.")
        lines = [name_by_number[number] for number in expected_numbers]
    elif len(matches) == len(lines) - 1 > 1 and not _NUMBERED_LINE.fullmatch(lines[0]):
        raise UsageError(f"{file_name} starts with {lines[0]!r}, which has no number. If it is a header, remove it.")
    names = [clean_cell(unquote_cell(line)).replace("\N{NO-BREAK SPACE}", " ") for line in lines]
    if repeated_names := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"{file_name} names the class {repeated_names[0]!r} twice. Write each class once.")
    return ClassList(names, first_number)
