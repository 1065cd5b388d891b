"""The `export` command, for datasets and for models. The docstring of `run_export` is the command's help."""

import shlex
from argparse import Namespace
from pathlib import Path

from vidprep.cli.training_output import format_int8_comparison
from vidprep.errors import UsageError
from vidprep.reporting import format_list, print_lines

_OPTIONS_BY_FORMAT = {"frames": ("protocol",), "onnx": ("int8", "data", "model")}


def run_export(args: Namespace) -> None:
    """Write a dataset as the frame directories that TSM and MMAction2 read, or a trained model as an .onnx file."""
    for option_format, options in _OPTIONS_BY_FORMAT.items():
        for option in options:
            if option_format != args.format and getattr(args, option):
                raise UsageError(
                    f"--{option} is for --format {option_format}, but the format is {args.format}. "
                    f"Omit --{option}, or set --format {option_format}."
                )
    if args.format == "onnx":
        _export_model(args)
    else:
        _export_dataset(args)


def _export_dataset(args: Namespace) -> None:
    from vidprep.reporting import FRAME_NAME_FORMAT, TSM_MIN_FRAMES, export_dataset

    source_path = Path(args.source)
    if source_path.suffix == ".pt" or (source_path / "last.pt").is_file():
        raise UsageError(f"{args.source} is a trained model, not a dataset. Export it with --format onnx.")
    result = export_dataset(args.source, output_directory=args.out, protocol=args.protocol, progress=True)
    frame_paths = result.directory / "frames" / "DIRECTORY" / FRAME_NAME_FORMAT
    list_files = ", ".join(map(str, result.list_files))
    warning = f"TSM's own loader will drop these clips, which have under {TSM_MIN_FRAMES} frames"
    print_lines(
        [f"Wrote {frame_paths}, numbered from 1, and {list_files}.", *format_list(warning, result.short_clip_ids)]
    )


def _export_model(args: Namespace) -> None:
    from vidprep.scores import UNFINISHED_RUN_WARNING
    from vidprep.trainer import export_model

    result = export_model(
        args.source, output_path=args.out, int8=args.int8, data=args.data, model=args.model, progress=True
    )
    lines = [
        f"Converted {result.checkpoint}. In float32, probabilities differ from torch's by at most "
        f"{result.probability_difference:.1g}."
    ]
    if result.int8:
        lines += format_int8_comparison(result.int8)
    if not result.is_run_finished:
        lines.append(UNFINISHED_RUN_WARNING)
    lines.append(f"Wrote {result.path} ({result.size_bytes / 1e6:.1f} MB)")
    lines.append(f"Next: vidprep predict {shlex.quote(str(result.path))} VIDEO")
    print_lines(lines)
