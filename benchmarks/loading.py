"""Loading training batches.

`compare_loaders` measures Hockey for run.py. Run this file to compare loaders on wide frames, and with another commit.
"""

import argparse
import json
import os
import resource
import sys
import time
import warnings
from functools import partial
from pathlib import Path

from measure import CORES, format_psnr, measure_megabytes, print_table, run_alternately, run_command

BENCHMARKS_DIRECTORY = Path(__file__).absolute().parent
TABLES = {
    "Loading, uint8": {
        "vidprep, cpu backend": "cpu-uint8",
        "MMAction2 on JPEG folders": "mmaction2",
        "vidprep, dali backend": "dali-uint8",
    },
    "Loading, normalised float32": {"vidprep, cpu backend": "cpu-float32", "TSM's way, with Pillow": "pil"},
}

# The other kinds are vidprep's, named BACKEND-DTYPE.
PEER_KINDS = ("mmaction2", "pil")
WIDE_PEERS = {"MMAction2 on JPEG folders": "mmaction2", "torchcodec with torch's resize": "torchcodec"}
PEER_WORKER_COUNTS = (CORES, CORES + 1, 2 * CORES)
BATCH_SIZE = 16


def call_in_subprocess(function, *arguments, checkout=BENCHMARKS_DIRECTORY.parent):
    """Call a function of this module with vidprep from `checkout`. The arguments arrive as strings."""
    program = f"import json, sys, loading; print(json.dumps(loading.{function.__name__}(*sys.argv[1:])))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [BENCHMARKS_DIRECTORY, checkout]))}
    result = run_command([sys.executable, "-P", "-c", program, *arguments], env=environment)
    return json.loads(result.output_lines[-1])


def choose_worker_count(measure):
    """A peer gets its fastest number of workers. vidprep keeps its default."""
    rates = {}
    for workers in PEER_WORKER_COUNTS:
        rates[workers], _ = measure(workers)
    return max(rates, key=rates.get)


def iterate_videos(loader):
    return (batch["video"] if isinstance(batch, dict) else batch for batch in loader)


def measure_rate(loader, size=224, seconds=3):
    """Clips per second over whole epochs, after one epoch of warm-up."""
    import torch

    assert {video.shape for video in iterate_videos(loader)} == {(BATCH_SIZE, 8, 3, size, size)}
    clip_count = 0
    start = time.perf_counter()
    while time.perf_counter() - start < seconds:
        clip_count += sum(map(len, iterate_videos(loader)))
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return clip_count / (time.perf_counter() - start)


def compare_loaders(dataset, frames, source, rounds):
    """Each run is a new process."""

    def run_loader(kind, workers):
        return call_in_subprocess(measure_loader, kind, workers, dataset, frames, source)

    for title, kinds in TABLES.items():
        benchmarks = {}
        for name, kind in kinds.items():
            workers = choose_worker_count(partial(run_loader, kind)) if kind in PEER_KINDS else CORES
            benchmarks[name] = partial(run_loader, kind, workers)
        print_table(title, "clips/s", run_alternately(benchmarks, rounds))


def measure_loader(kind, workers, dataset, frames, source):
    import torch
    from building import decode_reference_frames
    from peers.frame_loaders import MEAN, STD, create_data_loader

    import vidprep
    from vidprep.loaders import ClipLoader
    from vidprep.preprocessing.sampling import sample_segment_frames

    warnings.simplefilter("ignore")
    workers = int(workers)
    clip_ids = [clip.id for clip in vidprep.open_dataset(dataset).clips("train")]

    def create_loader(train):
        if kind in PEER_KINDS:
            return create_data_loader(kind, [Path(frames, clip_id) for clip_id in clip_ids], train, workers)
        backend, dtype = kind.split("-")
        return ClipLoader(
            dataset, "train", BATCH_SIZE, train=train, backend=backend, dtype=getattr(torch, dtype), workers=workers
        )

    initial_peak_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    clips_per_second = measure_rate(create_loader(train=True))
    added_megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_peak_kilobytes) / 1e3

    # Quality: each loader's centre view against the same pixels of the source.
    batch = next(iterate_videos(create_loader(train=False))).cpu()
    if batch.is_floating_point():
        batch = (batch * STD + MEAN) * 255
    references = (
        decode_reference_frames(next(Path(source).rglob(f"{clip_id}.avi")), (320, 256)) for clip_id in clip_ids
    )
    centres = (reference[sample_segment_frames(len(reference), 8), 16:240, 48:272] for reference in references)
    psnr = format_psnr(zip(batch.permute(0, 1, 3, 4, 2).numpy(), centres, strict=False))
    notes = {"Workers": workers, "PSNR, dB": psnr}
    if kind not in PEER_KINDS:  # A peer's memory is in its worker processes.
        notes["Memory above torch, MB"] = round(added_megabytes)
    return clips_per_second, notes


def measure_default_loader(dataset, size=224, seconds=3):
    """It uses only calls that every version of vidprep has."""
    import torch

    from vidprep.loaders import ClipLoader

    loader = ClipLoader(dataset, "train", BATCH_SIZE, size=size, backend="cpu", device="cpu", dtype=torch.uint8)
    return measure_rate(loader, size, seconds), {"Workers": CORES}


def prepare_source(source, directory):
    """Build a dataset and extract the peers' frame directories, unless they exist. Returns each one's notes."""
    from building import PEERS_DIRECTORY, list_videos, measure_psnr

    import vidprep

    notes_path = directory / "notes.json"
    if not notes_path.exists():
        vidprep.build_dataset("folder", source, output_directory=directory / "dataset")
        if not (directory / "frames").exists():
            run_command([sys.executable, PEERS_DIRECTORY / "opencv_loop.py", source, directory / "frames", "area"])
        notes = {
            name: {
                "Stored PSNR, dB": measure_psnr(directory / name, list_videos(source)),
                "Size, MB": round(measure_megabytes(directory / name)),
            }
            for name in ("dataset", "frames")
        }
        notes_path.write_text(json.dumps(notes))
    return json.loads(notes_path.read_text())


def compare_on_source(source, directory, rounds, seconds):
    """All loaders run in this process, one at a time, on the same clips."""
    from peers.frame_loaders import create_data_loader

    import vidprep

    notes = prepare_source(source, directory)
    dataset = vidprep.open_dataset(directory / "dataset")
    clip_directories = [directory / "frames" / Path(clip.id).name for clip in dataset.clips("train")]

    def measure_peer(kind, size, seconds, workers):
        loader = create_data_loader(kind, clip_directories, True, workers, BATCH_SIZE, size=size)
        return measure_rate(loader, size, seconds), {"Workers": workers}

    worker_counts = {
        kind: choose_worker_count(partial(measure_peer, kind, 224, seconds / 2)) for kind in WIDE_PEERS.values()
    }
    for size in (224, 112):
        benchmarks = {"vidprep, cpu backend": partial(measure_default_loader, dataset, size, seconds)}
        for name, kind in WIDE_PEERS.items():
            benchmarks[name] = partial(measure_peer, kind, size, seconds, worker_counts[kind])
        vidprep_row, *peer_rows = rows = run_alternately(benchmarks, rounds)
        vidprep_row.notes |= notes["dataset"]
        for row in peer_rows:
            row.notes |= notes["frames"]
        print_table(f"Loading {source.name} at {size}, uint8", "clips/s", rows)


def compare_with_checkout(dataset, checkout, rounds):
    benchmarks = {
        "vidprep": partial(call_in_subprocess, measure_default_loader, dataset),
        f"vidprep in {checkout}": partial(call_in_subprocess, measure_default_loader, dataset, checkout=checkout),
    }
    print_table(f"Loading {dataset.name} at 224, uint8", "clips/s", run_alternately(benchmarks, rounds))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path, nargs="*", help="directories of videos, as for `vidprep build folder`")
    parser.add_argument(
        "--baseline",
        type=Path,
        nargs=2,
        metavar=("CHECKOUT", "DATASET"),
        help="also load a built DATASET with the vidprep in the directory CHECKOUT",
    )
    parser.add_argument("--rounds", type=int, default=3, help="the number of runs of each loader")
    parser.add_argument("--seconds", type=float, default=1.5, help="the minimum duration of a run on a source")
    parser.add_argument("--work", type=Path, default=BENCHMARKS_DIRECTORY / ".work", help="the work directory")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for source in args.sources:
        compare_on_source(source.absolute(), args.work.absolute() / source.name, args.rounds, args.seconds)
    if args.baseline:
        checkout, dataset = args.baseline
        if not (checkout / "vidprep").is_dir():
            parser.error(f"{checkout} has no directory vidprep, so it is not a checkout")
        compare_with_checkout(dataset, checkout.absolute(), args.rounds)


if __name__ == "__main__":
    main()
