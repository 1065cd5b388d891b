"""Every command's options and help. The functions behind the commands check the values that need context."""

import argparse
import importlib.util
import math
import textwrap
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from vidprep.cli import commands, demo, export, prediction, preview, reporting, training
from vidprep.errors import UsageError
from vidprep.imports import is_import_path
from vidprep.manifests import RECIPES, parse_class_names, parse_duration, parse_fraction, parse_frame_rate
from vidprep.storage import parse_local_path, strip_credentials
from vidprep.version import __version__

# A command returns its exit status, or None for 0.
_Command = Callable[[argparse.Namespace], int | None]
# Takes a command's function, an example of its arguments and more help, and returns the command's parser.
_AddCommand = Callable[..., argparse.ArgumentParser]


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="vidprep", description="Turn video datasets into WebDataset shards with reproducible splits."
    )
    parser.add_argument("--version", action="version", version=f"vidprep {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    add_command = partial(_add_command, subparsers)
    _add_demo(add_command)
    _add_build(add_command)
    _add_dataset_commands(add_command)
    _add_review_commands(add_command)
    _add_export(add_command)
    _add_model_commands(add_command)

    if not argv or argv[0] not in subparsers.choices:
        return parser.parse_args(argv or ["--help"])
    # Only a command's own parser accepts positional arguments after options, as in `build folder --out x clips`.
    command_parser = subparsers.choices[argv[0]]
    args, unknown_arguments = command_parser.parse_known_intermixed_args(argv[1:])
    if unknown_arguments:
        hint = ". Write a setting as key=value, as in epochs=5." if "settings" in args else ""
        command_parser.error(f"unrecognized arguments: {' '.join(map(strip_credentials, unknown_arguments))}{hint}")
    return args


def _add_command(subparsers: Any, run: _Command, example: str, more_help: str = "") -> argparse.ArgumentParser:
    name = run.__name__.removeprefix("run_")
    parser: argparse.ArgumentParser = subparsers.add_parser(
        name,
        help=run.__doc__,
        description=run.__doc__,
        epilog=f"{more_help}example:\n  vidprep {name} {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(run=run)
    return parser


def _add_demo(add_command: _AddCommand) -> None:
    parser = add_command(demo.run_demo, "")
    parser.set_defaults(parse_arguments=parse_arguments)  # The demo runs other commands.
    add = parser.add_argument
    add("--out", type=_PATH, default="data/demo", metavar="DIR", help="default: data/demo")
    add("--run", dest="run_directory", type=_PATH, default="runs/demo", metavar="RUN", help="default: runs/demo")


def _add_build(add_command: _AddCommand) -> None:
    datasets = "".join(f"  {name:<10}{recipe.title}\n" for name, recipe in RECIPES.items())
    add = add_command(commands.run_build, "hockey HockeyFights.zip", f"datasets:\n{datasets}\n").add_argument
    add("dataset", type=_parse_dataset, metavar="DATASET", help="one of the datasets below, or package.module:RECIPE")
    add(
        "sources", nargs="*", default=[], metavar="SOURCE",
        help="the path or URL of a directory, or of a zip, tar, 7z or rar, or a part of one (default: . or downloads)",
    )  # fmt: skip
    add("--out", metavar="DIR", help="a directory or a URL (default: data/DATASET)")
    add(
        "--annotations", action="append", default=[], metavar="PATH",
        help="split lists that are not among the sources; for folder, a list of labels or of cuts. It can be repeated",
    )  # fmt: skip
    add("--manifest", type=_PATH, metavar="FILE", help="take the default protocol's splits from this manifest")
    add("--clip-seconds", type=_DURATION, metavar="S", help="for folder: tile videos or cuts into clips of this length")
    add("--background", metavar="LABEL", help="for folder: also cut the time that the cut list leaves out")
    add("--seed", type=int, help="for expanded: chooses the cuts (default: 0)")
    add("--classes", type=_CLASS_NAMES, metavar="A,B,...", help="for folder: the classes in label order, or their file")
    add("--group-by", metavar="COLUMN", help="keep clips with one value in this column of the list in one split")
    add("--allow-missing", action="store_true", help="finish without absent or unreadable clips, and record them")
    add("--overwrite", action="store_true", help="allow dropping or replacing clips, and other classes or settings")
    add("--short-side", type=_parse_count, default=256, metavar="PIXELS", help="shrink frames to this (default: 256)")
    add("--fps", type=_FRAME_RATE, metavar="F", help="store at most F frames a second (default: every frame)")
    add("--quality", type=int, default=85, metavar="1-100", help="JPEG quality, or its H.264 equivalent (default: 85)")
    add("--store", choices=("frames", "video"), default="frames", help="JPEG frames (default), or smaller H.264")
    add("--decoder", choices=("av", "decord", "ffmpeg"), default="av", help="default: av")
    add("--workers", type=_parse_count, metavar="N", help="encoding processes (default: one per core)")
    add("--ray", metavar="ADDRESS", help="encode on this Ray cluster: auto, or its head's HOST:PORT")


def _add_dataset_commands(add_command: _AddCommand) -> None:
    add = add_command(commands.run_info, "data/hockey").add_argument
    add("dir", metavar="DIR")
    add("--json", action="store_true", help="print it all as JSON")

    add_command(commands.run_verify, "data/hockey").add_argument("dir", metavar="DIR")
    add_command(commands.run_audit, "data/hockey").add_argument("dir", metavar="DIR")

    examples = [
        "--test 0.2 --val 0.1",
        "--folds 5 --val 0.1 --group-by camera",
        "--train-fraction 0.25 --name quarter",
        "--import mine.csv",
        "--compare paper theirs.csv",
    ]
    add = add_command(commands.run_split, "DIR " + "\n  vidprep split DIR ".join(examples)).add_argument
    add("dir", metavar="DIR")
    add("--test", type=_FRACTION, metavar="FRACTION", help="hold out this fraction of each class, in whole groups")
    add("--val", type=_FRACTION, metavar="FRACTION", help="the same, for validation; also with --folds or --protocol")
    add("--folds", type=_parse_count, metavar="K", help="make K protocols, NAME1 to NAMEK")
    add("--train-fraction", type=_FRACTION_OR_ONE, metavar="F", help="keep this fraction of the training clips")
    add("--protocol", help="the protocol or family of folds that --train-fraction or --val starts from")
    add("--group-by", metavar="COLUMN", help="keep the clips with one value in this metadata column in one split")
    add("--seed", type=int, default=0, help="default: 0")
    add("--import", dest="manifest", type=_PATH, metavar="FILE", help="a CSV file with the columns id and split")
    add("--name", help="the new protocol's name (default: from the other options)")
    add("--overwrite", action="store_true", help="replace a protocol of that name, unless it is a published one")
    add("--compare", nargs=2, metavar=("A", "B"), help="two protocols or manifest files")

    example = "data/hockey data/mine --out data/both --class-map fight=violent,calm=non-violent"
    add = add_command(commands.run_merge, example).add_argument
    add("dirs", nargs="+", metavar="DIR", help="two or more built datasets")
    add("--out", required=True, metavar="DIR", help="a directory or a URL")
    add("--class-map", metavar="OLD=NEW,...", help="rename classes; NAME/OLD applies only to the directory NAME")
    add("--overwrite", action="store_true", help="replace another dataset in --out")

    add = add_command(reporting.run_diff, "data/old data/new").add_argument
    add("first", metavar="DIR", help="the old dataset")
    add("second", metavar="DIR", help="the new dataset")
    add("--json", action="store_true", help="print the differences as JSON")


def _add_review_commands(add_command: _AddCommand) -> None:
    add = add_command(reporting.run_report, "data/hockey --run runs/quick-fold").add_argument
    add("dir", metavar="DIR")
    add(
        "--run", dest="run_directory", type=_PATH, metavar="RUN",
        help="show the mistakes of this run, family of folds or output of eval",
    )  # fmt: skip
    add("--out", type=_PATH, metavar="FILE", help="default: DIR/report.html, or RUN/report.html")

    add = add_command(preview.run_preview, "data/hockey --split val").add_argument
    add("dir", metavar="DIR")
    add("--out", type=_PATH, metavar="FILE", help="default: DIR/preview.png")
    add("--split", default="train", help="a split, several as in train,val, or all (default: train)")
    add("--protocol", help="default: the dataset's")
    add("--clips", type=_parse_count, default=8, metavar="N", help="default: 8")
    add("--segments", type=_parse_count, default=8, metavar="T", help="default: 8")
    add("--frames-per-segment", type=_parse_count, default=1, metavar="N", help="default: 1")
    add("--frame-gap-seconds", type=_SECONDS, metavar="SECONDS", help="between a segment's frames (default: one frame)")
    size_type = _create_argument_type(preview.parse_size)
    add("--size", type=size_type, default=224, metavar="PIXELS", help="one side, or HEIGHTxWIDTH (default: 224)")
    add("--train", action=argparse.BooleanOptionalAction, help="shuffle and augment (default: only the train split)")
    add("--crop", help="for training: multi_scale (the default), random_resized, short_side_jitter or whole_frame")
    add("--num-views", type=_parse_count, default=1, metavar="N", help="training views of each clip (default: 1)")
    add("--views", default="centre", help="for evaluation: centre (the default), 3crop, whole, stretch and others")
    add("--seed", type=int, default=0, help="default: 0")
    add(
        "--flip",
        action=argparse.BooleanOptionalAction,
        help="mirror half of the training clips (default: the dataset's)",
    )


def _add_export(add_command: _AddCommand) -> None:
    examples = ["data/hockey --out hockey-frames", "runs/gate --format onnx --out model.onnx"]
    add = add_command(export.run_export, "\n  vidprep export ".join(examples)).add_argument
    add("source", metavar="DIR|RUN", help="a built dataset; or for onnx, a run's directory or a .pt file")
    add("--format", choices=("frames", "onnx"), default="frames", help="default: frames")
    add(
        "--out", type=_PATH, metavar="PATH",
        help="a new or empty directory (default: NAME-frames); or for onnx, a file (default: RUN/model.onnx)",
    )  # fmt: skip
    add("--protocol", help="for frames (default: the dataset's)")
    add("--int8", action="store_true", help="for onnx: convert to 8 bits, and print the accuracy before and after")
    add("--data", metavar="DIR", help="for --int8: the dataset that the model was trained on")
    add("--model", metavar="MODULE:FACTORY", help="for onnx: for a checkpoint of your own network")


def _add_model_commands(add_command: _AddCommand) -> None:
    configs = textwrap.indent(textwrap.fill(", ".join(_list_config_names()), break_on_hyphens=False), "  ")
    example = "ptsm-hockey-imagenet --data data/hockey protocol=fold1 lr=1e-3"
    add = add_command(training.run_train, example, f"configs:\n{configs}\n\n").add_argument
    add("config", metavar="CONFIG", help="one of the configs below, or a YAML file")
    add("settings", nargs="*", default=[], metavar="key=value", help="settings that replace the config's")
    add("--data", required=True, metavar="DIR", help="a built dataset")
    add("--out", type=_PATH, metavar="RUN", help="default: runs/CONFIG-PROTOCOL")

    views = "centre, square, whole, stretch, 3crop, 5crop, 10crop, 2clip, accurate or dense"
    parser = add_command(training.run_eval, "runs/quick-paper --data data/hockey --views accurate")
    _add_checkpoint_options(parser)
    add = parser.add_argument
    add("--data", required=True, metavar="DIR", help="a built dataset")
    add("--protocol", help="a protocol or a family (default: the one it was trained with, or else the dataset's)")
    add("--class-map", metavar="OLD=NEW,...", help="rename classes so that they match; several may get one name")
    add("--split", help="default: test, or val if that has no labels")
    add("--views", help=f"{views} (default: the config's)")
    add("--backend", choices=("auto", "cpu", "dali"), default="auto", help="the loader's backend (default: auto)")
    add("--out", type=_PATH, metavar="DIR", help="for the per-clip scores (default: beside the checkpoint)")

    _add_predict(add_command, views)

    add = add_command(training.run_compare, "runs/*").add_argument
    add("runs", type=_PATH, nargs="+", metavar="RUN")
    add("--json", action="store_true", help="print the rows as JSON")


def _add_predict(add_command: _AddCommand, views: str) -> None:
    examples = [
        "runs/quick-paper match.mp4 --keyframes",
        "runs/gate recordings --annotations incidents.csv",
        "gate.onnx rtsp://camera/1 --jsonl",
    ]
    parser = add_command(prediction.run_predict, "\n  vidprep predict ".join(examples))
    add = parser.add_argument
    add("checkpoint", metavar="MODEL", help="a run's directory, a .pt file or an .onnx file")
    add("videos", nargs="+", metavar="SOURCE", help="a video, a directory of them, a URL, or - for standard input")
    _add_model_options(parser)
    add("--window", type=_SECONDS, metavar="S", help="default: the median length of the training clips")
    add("--hop", type=_SECONDS, metavar="S", help="from one window to the next (default: half a window)")
    add("--views", help=f"{views} (default: whole, or stretch for a model that uses it)")
    add("--threshold", type=_PROBABILITY, default=0.5, metavar="P", help="an event's minimum score (default: 0.5)")
    add("--min-duration", type=_parse_time_limit, default=0, metavar="S", help="omit shorter events (default: 0)")
    add("--merge-gap", type=_parse_time_limit, default=0, metavar="S", help="join events this close (default: 0)")
    add("--annotations", type=_PATH, metavar="CUTS.csv", help="score the events against this list of incidents")
    add("--keyframes", action="store_true", help="also draw the frames that give each event its best score")
    add(
        "--max-latency", type=_parse_time_limit, default=5, metavar="S",
        help="drop a live window that has waited this long, or inf to drop none (default: 5)",
    )  # fmt: skip
    add(
        "--reconnect", type=_parse_time_limit, default=math.inf, metavar="S",
        help="retry a lost live source for this long (default: inf)",
    )  # fmt: skip
    add("--out", type=_PATH, default="predictions", metavar="DIR", help="default: predictions")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print the results as JSON at the end")
    add("--jsonl", action="store_true", help="print each window and event as a line of JSON, as it happens")


def _add_checkpoint_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=_PATH, metavar="CHECKPOINT", help="a .pt file, or a run's directory")
    _add_model_options(parser)
    add("--json", action="store_true", help="print the results as JSON")


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--positive", metavar="CLASS", help="the class to detect (default: violent, if there is one)")
    add("--model", metavar="MODULE:FACTORY", help="for a checkpoint of your own network")
    add("--device", help="default: cuda if there is one, else cpu")


def _list_config_names() -> list[str]:
    """Without importing the trainer, which would wait for torch."""
    package = importlib.util.find_spec("vidprep.trainer")
    assert package and package.origin
    return sorted(path.stem for path in Path(package.origin).parent.glob("configs/*.yaml"))


def _parse_dataset(text: str) -> str:
    if text.lower() not in RECIPES and not is_import_path(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(RECIPES)}, or package.module:RECIPE")
    return text


def _check_class_names(text: str) -> str:
    """The text is returned unchanged, because it may be the path of a file."""
    parse_class_names(text)
    return text


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _parse_time_limit(text: str) -> float:
    """A duration, which may also be 0 or inf."""
    with suppress(ValueError):
        if float(text) in (0, math.inf):
            return float(text)
    return _SECONDS(text)


def _create_argument_type[T](parse: Callable[[str], T]) -> Callable[[str], T]:
    """argparse shows the message of an `ArgumentTypeError`, but not that of other errors."""

    def parse_argument(text: str) -> T:
        try:
            return parse(text)
        except UsageError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse_argument


_PATH = _create_argument_type(parse_local_path)
_CLASS_NAMES = _create_argument_type(_check_class_names)
_DURATION = _create_argument_type(parse_duration)
_FRAME_RATE = _create_argument_type(parse_frame_rate)
_FRACTION = _create_argument_type(parse_fraction)
_FRACTION_OR_ONE = _create_argument_type(partial(parse_fraction, allows_one=True))
_SECONDS = _create_argument_type(lambda text: float(parse_duration(text)))
_PROBABILITY = _create_argument_type(lambda text: float(parse_fraction(text)))
