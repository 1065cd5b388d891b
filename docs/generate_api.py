"""Write docs/api.md from the Google-style docstrings of vidprep's public names. `make docs` runs this.

Types are taken from the source text, because the `repr` of an annotation differs between Python versions.
"""

import ast
import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

OUTPUT_PATH = Path(__file__).with_name("api.md")
LINE_LENGTH = 120

# A package also exports names for its neighbours, so the names that are meant for users are listed here.
PUBLIC_NAMES = {
    "vidprep": [
        "build_dataset",
        "describe_dataset",
        "verify_dataset",
        "audit_dataset",
        "split_dataset",
        "compare_splits",
        "merge_datasets",
        "diff_datasets",
        "write_report",
        "export_dataset",
        "open_dataset",
        "Dataset",
        "Dataset.clips",
        "Dataset.splits",
        "Dataset.get_metadata_column",
        "Dataset.read_frames",
        "BuiltDataset",
        "Clip",
        "VidprepError",
        "UsageError",
        "DecodeError",
        "CorruptDataError",
        "NetworkError",
        "ResourceError",
    ],
    "vidprep.loaders": [
        "ClipLoader",
        "ClipLoader.device",
        "ClipLoader.backend",
        "ClipLoader.backend_reason",
        "ClipLoader.set_epoch",
        "ClipLoader.state_dict",
        "ClipLoader.load_state_dict",
        "Batch",
        "Views",
        "MultiScaleCrop",
        "RandomResizedCrop",
        "ShortSideJitterCrop",
        "WholeFrameCrop",
        "FrameSize",
        "Box",
        "ClipDataset",
        "ClipDataset.set_epoch",
        "as_webdataset",
        "write_preview",
        "video_windows",
        "Window",
        "Window.video",
        "Window.sample_random_frames",
        "Window.decode_frame",
    ],
    "vidprep.trainer": [
        "train_model",
        "evaluate_checkpoint",
        "compare_runs",
        "export_model",
        "ModelExport",
        "Int8Comparison",
        "create_model",
        "load_checkpoint",
        "Checkpoint",
        "Checkpoint.model",
        "Checkpoint.input_spec",
        "Config",
        "TrainingResults",
        "EvaluationResults",
        "Metrics",
        "ComparisonRow",
    ],
    "vidprep.inference": [
        "Predictor",
        "Predictor.window_seconds",
        "Predictor.hop_seconds",
        "Predictor.predict_clip",
        "Predictor.predict_windows",
        "predict_videos",
        "evaluate_alarms",
        "ScoredWindow",
        "Gap",
        "DroppedWindows",
        "VideoPrediction",
        "AlarmReport",
        "AlarmMetrics",
        "MatchRow",
        "InputSpec",
    ],
}
# Records that users receive but do not import. Their modules are internal, so the page does not show them.
RESULT_TYPES = [
    "vidprep.builder.build:BuildReport",
    "vidprep.dataset.verify:Verification",
    "vidprep.builder.audit_dataset:AuditResult",
    "vidprep.builder.split_dataset:SplitResult",
    "vidprep.builder.compare_splits:SplitComparison",
    "vidprep.builder.compare_splits:ComparedProtocol",
    "vidprep.reporting.export:ExportResult",
    "vidprep.scores.pooling:Coverage",
    "vidprep.loaders.datasets:Sample",
    "vidprep.trainer.data_summary:DataSummary",
]
# Classes whose fields have a table on another page. tests/test_docs.py checks that table.
FIELD_TABLES = {"Config": "training.md#settings"}
# Classes with a public constructor. Instances of the others come from functions.
CONSTRUCTED_CLASSES = {"ClipLoader", "ClipDataset", "Predictor"}

INTRODUCTION = """\
<!-- Generated from the docstrings by `make docs`. Do not edit. -->

# API reference

[The Python API](python.md) has examples and the conventions that these functions share. `PathOrUrl` is a `str` or an
`os.PathLike`, and can be a URL. In shapes, B is the batch size, V the number of views and T the number of frames."""

type Definition = ast.FunctionDef | ast.ClassDef


class MissingDocumentationError(Exception):
    """A public name has no docstring, or its docstring does not describe exactly its parameters or fields."""


def generate_reference() -> str:
    blocks = [INTRODUCTION]
    for package, names in PUBLIC_NAMES.items():
        blocks.append(f"## {package}")
        blocks.append(", ".join(f"[`{name}`](#{name.lower()})" for name in names if "." not in name))
        for name in names:
            blocks += format_entry(package, name)
    blocks.append("## Other result types")
    for path in RESULT_TYPES:
        blocks += format_entry(*path.split(":"))
    return "\n\n".join(blocks) + "\n"


def format_entry(package: str, name: str) -> Iterator[str]:
    """Yield the Markdown blocks for a function, a class, or a member such as `Dataset.clips`."""
    definition = find_definition(package, name)
    docstring = ast.get_docstring(definition)
    if not docstring:
        raise MissingDocumentationError(f"{package}.{name} has no docstring.")
    summary, sections = split_sections(docstring)
    yield f"#### {name}" if "." in name else f"### {name}"

    value = pkgutil.resolve_name(f"{package}:{name}")
    types = {}
    if inspect.isfunction(value) or name in CONSTRUCTED_CLASSES:
        function = definition if isinstance(definition, ast.FunctionDef) else find_child(definition, "__init__")
        types["Args"] = get_parameter_types(function)
        yield format_signature(name, value, function)
    elif isinstance(definition, ast.ClassDef) and name not in FIELD_TABLES:
        types["Attributes"] = get_field_types(definition)
    check_documented(name, types, sections)

    yield summary
    if name in FIELD_TABLES:
        yield f"Its fields are listed [in the manual]({FIELD_TABLES[name]})."
    for title, body in sections.items():
        if title in ("Args", "Attributes", "Raises"):
            yield f"**{title}**"
            yield format_items(parse_items(body), types.get(title, {}))
        elif title == "Example":
            # The tests run every `python` block of the manual, and a docstring's example is only a fragment.
            yield body.replace("```python", "```py")
        else:
            yield f"**{title}:** {body}"


def find_definition(package: str, name: str) -> Definition:
    top_level_name, _, member_name = name.partition(".")
    module = inspect.getmodule(pkgutil.resolve_name(f"{package}:{top_level_name}"))
    definition = find_child(ast.parse(inspect.getsource(module)), top_level_name)
    return find_child(definition, member_name) if member_name else definition


def find_child(parent: ast.Module | Definition, name: str) -> Definition:
    definitions = [node for node in parent.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return {node.name: node for node in definitions}[name]


def get_parameter_types(function: ast.FunctionDef) -> dict[str, str]:
    arguments = function.args
    parameters = {argument.arg: argument for argument in (*arguments.posonlyargs, *arguments.args)}
    if arguments.vararg:
        parameters[f"*{arguments.vararg.arg}"] = arguments.vararg
    parameters |= {argument.arg: argument for argument in arguments.kwonlyargs}
    if arguments.kwarg:
        parameters[f"**{arguments.kwarg.arg}"] = arguments.kwarg
    return {name: format_type(argument.annotation) for name, argument in parameters.items() if name != "self"}


def get_field_types(class_definition: ast.ClassDef) -> dict[str, str]:
    fields = [node for node in class_definition.body if isinstance(node, ast.AnnAssign)]
    return {field.target.id: format_type(field.annotation) for field in fields if not field.target.id.startswith("_")}


def format_type(annotation: ast.expr) -> str:
    if isinstance(annotation, ast.Constant):  # None, or a forward reference in quotes.
        return str(annotation.value)
    return ast.unparse(annotation)


def format_signature(name: str, value: Any, function: ast.FunctionDef) -> str:
    """The types of the parameters are left to the list below it."""
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name != "self"
    ]
    signature = f"{name}{inspect.Signature(parameters)}"
    if function.name != "__init__":
        signature += f" -> {format_type(function.returns)}"
    return f"```py\n{wrap_text(signature, indent='    ')}\n```"


def split_sections(docstring: str) -> tuple[str, dict[str, str]]:
    """Return the text before the first section, and the body of each section by its title, such as `Args`."""
    summary, *parts = re.split(r"^(Args|Attributes|Example|Raises|Returns|Yields):\n", docstring, flags=re.MULTILINE)
    titles, bodies = parts[::2], parts[1::2]
    return summary.strip(), {title: textwrap.dedent(body).strip() for title, body in zip(titles, bodies, strict=True)}


def parse_items(section_body: str) -> dict[str, str]:
    """`"size: In\\n    pixels."` gives `{"size": "In pixels."}`."""
    lines = re.sub(r"\n +", " ", section_body).splitlines()
    return {name: description.strip() for name, _, description in (line.partition(":") for line in lines)}


def check_documented(name: str, types: dict[str, dict[str, str]], sections: dict[str, str]) -> None:
    for title, types_by_name in types.items():
        items = parse_items(sections.get(title, ""))
        missing_names = [item for item in types_by_name if not items.get(item)]
        if missing_names:
            raise MissingDocumentationError(f"The {title} section of {name} lacks {', '.join(missing_names)}.")
        # Attributes can also be set in `__init__`, so only an unknown parameter is an error.
        unknown_names = [item for item in items if item not in types_by_name]
        if unknown_names and title == "Args":
            raise MissingDocumentationError(f"{name} has no parameter named {', '.join(unknown_names)}.")


def format_items(descriptions: dict[str, str], types_by_name: dict[str, str]) -> str:
    lines = []
    for name, description in descriptions.items():
        type_note = f" (`{types_by_name[name]}`)" if name in types_by_name else ""
        lines.append(f"- `{name}`{type_note}: {description}")
    return "\n".join(lines)


def wrap_text(text: str, indent: str) -> str:
    return textwrap.fill(text, LINE_LENGTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


if __name__ == "__main__":
    OUTPUT_PATH.write_text(generate_reference(), encoding="utf-8")
