"""Match a dataset's classes to a model's, by name or through a class map."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vidprep.errors import UsageError
from vidprep.trainer.weight_files import format_names


class ClassMatch(NamedTuple):
    """The name under which each class is scored. Classes that have the same name are scored as one."""

    model_classes: list[str]
    dataset_classes: list[str]


def match_classes(
    model_classes: Sequence[str], dataset_classes: Sequence[str], class_map: Mapping[str, str], checkpoint_name: str
) -> ClassMatch:
    """Rename the dataset's classes, and then those of the model that the renamed dataset lacks.

    So with `a=b,b=a` only the dataset's labels are swapped, and with `kick=fight` the model's `kick` counts as `fight`.
    """
    if unknown_names := [name for name in class_map if name not in dataset_classes and name not in model_classes]:
        raise UsageError(
            f"class_map renames {_quote_names(unknown_names)}, which is not a class. The dataset has "
            f"{_quote_names(dataset_classes)}, and the model has {_quote_names(model_classes)}."
        )
    renamed_dataset = [class_map.get(name, name) for name in dataset_classes]
    renamed_model = [name if name in renamed_dataset else class_map.get(name, name) for name in model_classes]
    if missing_names := [name for name in dict.fromkeys(renamed_dataset) if name not in renamed_model]:
        raise UsageError(
            f"The model has no class {_quote_names(missing_names)}; it has {format_names(renamed_model)}. "
            f"Classes are matched by name. Map them with --class-map OLD=NEW, or fine-tune with init={checkpoint_name}."
        )
    return ClassMatch(renamed_model, renamed_dataset)


def _quote_names(names: Sequence[str]) -> str:
    return format_names([repr(name) for name in names])
