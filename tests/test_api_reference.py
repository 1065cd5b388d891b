"""docs/api.md matches the docstrings, and the docstrings describe every public name and parameter."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import REPOSITORY

import vidprep

generator = SimpleNamespace(**runpy.run_path(str(REPOSITORY / "docs/generate_api.py")))


def test_reference_matches_the_docstrings():
    """`generate_reference` also raises an error if a name, a parameter or a field has no documentation."""
    assert generator.OUTPUT_PATH.read_text("utf-8") == generator.generate_reference(), "Run `make docs`."


def test_reference_lists_every_top_level_name():
    unlisted_names = set(vidprep.__all__) - set(generator.PUBLIC_NAMES["vidprep"])
    assert unlisted_names == {"inference", "loaders", "trainer", "__version__"}


@pytest.mark.parametrize(
    ("name", "source", "expected_message"),
    [
        ("no_docstring", "def no_docstring() -> None: ...", "has no docstring"),
        ("missing_parameter", 'def missing_parameter(*, size: int) -> None: "Text."', "Args section .* lacks size"),
        ("extra_parameter", r'def extra_parameter() -> None: "Text.\n\nArgs:\n  size: Text."', "no parameter named"),
        ("MissingField", 'class MissingField: "Text."; size: int', "Attributes section .* lacks size"),
    ],
)
def test_incomplete_docstring_is_rejected(name, source, expected_message, monkeypatch):
    module_name = f"example_{name.lower()}"
    Path(f"{module_name}.py").write_text(source)
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(generator.MissingDocumentationError, match=expected_message):
        list(generator.format_entry(module_name, name))
