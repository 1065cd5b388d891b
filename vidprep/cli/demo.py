"""`vidprep demo`: every step once, on generated clips."""

import shlex
import tempfile
import time
from argparse import Namespace
from pathlib import Path

import vidprep
from vidprep.cli.commands import print_build_result
from vidprep.cli.training import use_huge_pages
from vidprep.reporting import print_lines

_CLIPS_PER_CLASS = 60
_STREAMED_EPOCH_COUNT = 3
_SECONDS_PER_MOTION = 6


def run_demo(args: Namespace) -> None:
    """Generate a small dataset, build it, stream it, train on it and predict."""
    use_huge_pages()
    from vidprep.demo import MOTIONS, write_clips, write_motion_sequence

    def run_command(*words: object) -> None:
        argv = list(map(str, words))
        print_lines([f"\n$ vidprep {shlex.join(argv)}"])
        command_args = args.parse_arguments(argv)
        command_args.run(command_args)

    print_lines(["Generating clips of discs that drift down, left, right or up."])
    with tempfile.TemporaryDirectory(prefix="vidprep-demo-") as source_directory:
        write_clips(Path(source_directory), _CLIPS_PER_CLASS)
        start_time = time.perf_counter()
        data = vidprep.build_dataset("folder", source_directory, output_directory=args.out, progress=True)
    print_build_result(data, time.perf_counter() - start_time)
    _stream_batches(data)
    run_command("train", "demo", "--data", args.out, "--out", args.run_directory)
    run_command("eval", args.run_directory, "--data", args.out)
    video = args.run_directory / "tour.mp4"
    write_motion_sequence(video, list(MOTIONS), _SECONDS_PER_MOTION)
    print_lines([f"\n{video} drifts {', '.join(MOTIONS)}, for {_SECONDS_PER_MOTION} s each."])
    run_command("predict", args.run_directory, video, "--out", args.run_directory)
    print_lines(["\nNext, your own clips: vidprep build folder PATH"])


def _stream_batches(data: "vidprep.Dataset") -> None:
    loader = vidprep.loaders.ClipLoader(data, "train", batch_size=16, size=112)
    start_time = time.perf_counter()
    shapes = [list(batch["video"].shape) for _ in range(_STREAMED_EPOCH_COUNT) for batch in loader]
    clips_per_second = len(shapes) * loader.batch_size / (time.perf_counter() - start_time)
    summary = f"Streamed {len(shapes)} batches of {shapes[0]} with the {loader.backend} backend"
    print_lines([f"\n{summary}: {clips_per_second:,.0f} clips/s."])
