"""Choose the class that binary metrics and events refer to."""

from collections.abc import Sequence

from vidprep.errors import UsageError
from vidprep.manifests import VIOLENCE_CLASSES

_MAX_LISTED_CLASSES = 30


def resolve_positive_class(classes: Sequence[str], requested_class: str | None = None) -> str | None:
    """The class to detect: `requested_class`, or else `violent` if it is among `classes`."""
    if requested_class is None:
        _, violent_class = VIOLENCE_CLASSES
        return violent_class if violent_class in classes else None
    if requested_class not in classes:
        choices = ", ".join(classes[:_MAX_LISTED_CLASSES])
        raise UsageError(f"positive is {requested_class!r}, but must be one of: {choices}.")
    return requested_class
