"""Python 3.12 and 3.13 evaluate annotations at import, so one that raises makes its module unusable there."""

import importlib
import inspect
import tomllib
from pathlib import Path

from helpers import REPOSITORY


def import_source_modules():
    for package_name in tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]:
        package = importlib.import_module(package_name)
        yield package
        for path in Path(package.__file__).parent.glob("[!_]*.py"):
            yield importlib.import_module(f"{package_name}.{path.stem}")


def test_every_annotation_can_be_evaluated():
    annotation_count = 0
    for module in import_source_modules():
        classes = [value for value in vars(module).values() if inspect.isclass(value)]
        classes = [value for value in classes if value.__module__ == module.__name__]
        for namespace in (module, *classes):
            functions = [value for value in vars(namespace).values() if inspect.isfunction(value)]
            own_functions = [function for function in functions if function.__module__ == module.__name__]
            for annotated in (namespace, *own_functions):
                annotation_count += len(inspect.get_annotations(annotated))
    assert annotation_count > 1000
