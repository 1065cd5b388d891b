"""Measure the leak audit's recall and precision on edited copies of real clips, and its share of a build's CPU time.

python benchmarks/audit.py recall DIRECTORY [--every N]
python benchmarks/audit.py cost DIRECTORY [--dataset NAME]
"""

import argparse
import resource
import tempfile
import time
from functools import partial
from pathlib import Path

import av
import cv2
import numpy as np
from building import list_videos
from copies import EDITS, compress_frames, resize_frames
from measure import Row, print_table

import vidprep
from vidprep.duplicates import (
    AuditedClip,
    SignatureBuilder,
    find_duplicate_pairs,
    get_reduction_factor,
    read_audited_clips,
)
from vidprep.manifests import merge_groups

STORED_SHORT_SIDE = 256
# Every copy is also scaled to this size before it is edited, which saves most of the time for encoding it.
COPY_SHORT_SIDE = 144
COPY_SUFFIX = " (copy)"


def read_video(path):
    """Return a video's grey frames at the size that a build stores, and its rate."""
    with av.open(path) as container:
        frames = []
        for frame in container.decode(video=0):
            scale = min(1, STORED_SHORT_SIDE / min(frame.width, frame.height))
            size = {"width": round(frame.width * scale), "height": round(frame.height * scale)}
            frames.append(frame.to_ndarray(format="gray", interpolation="AREA", threads=1, **size))
        return np.array(frames), float(container.streams.video[0].average_rate)


def create_clip(name, frames, fps):
    _, height, width = frames.shape
    factor = get_reduction_factor(width, height)
    builder = SignatureBuilder(fps)
    for frame in frames:
        reduced_frame = frame[: height // factor * factor, : width // factor * factor]
        for _ in range(factor.bit_length() - 1):
            reduced_frame = cv2.resize(reduced_frame, None, None, 0.5, 0.5, cv2.INTER_AREA)
        builder.add_frame(reduced_frame, (width, height))
    return AuditedClip(name, partial(bytes, builder.finish()), len(frames))


def create_clips(source_directory, every):
    """Return the originals by name, and for each kind of copy, the copies of every `every`th one."""
    originals = {}
    copies_by_kind = {kind: {} for kind in EDITS}
    for index, path in enumerate(list_videos(source_directory)):
        name = path.relative_to(source_directory).as_posix()
        frames, fps = read_video(path)
        originals[name] = create_clip(name, frames, fps)
        if index % every == 0:
            _, height, width = frames.shape
            scale = min(1, COPY_SHORT_SIDE / min(height, width))
            small_frames = resize_frames(frames, width * scale, height * scale)
            rng = np.random.default_rng(index)
            for kind, edit in EDITS.items():
                edited_frames, copy_fps = edit(small_frames, fps, rng)
                copy = create_clip(name + COPY_SUFFIX, compress_frames(edited_frames, copy_fps), copy_fps)
                copies_by_kind[kind][name + COPY_SUFFIX] = copy
    return originals, copies_by_kind


def measure_recall(source_directory, every):
    """Each kind of copy is audited with the originals alone, so that it cannot be found through another kind."""
    originals, copies_by_kind = create_clips(source_directory, every)
    original_pairs = find_duplicate_pairs(originals)
    print(f"The {len(originals):,} originals have {len(original_pairs)} pairs, which are left out below:")
    print(*original_pairs, sep="\n")
    groups = merge_groups(originals, [(pair.a, pair.b) for pair in original_pairs])

    rows = []
    for kind, copies in copies_by_kind.items():
        pairs = [
            (pair.a.removesuffix(COPY_SUFFIX), pair.b.removesuffix(COPY_SUFFIX))
            for pair in find_duplicate_pairs(originals | copies)
        ]
        found_count = sum(name_a == name_b for name_a, name_b in pairs)
        other_pairs = [(name_a, name_b) for name_a, name_b in pairs if groups[name_a] != groups[name_b]]
        notes = {
            "Found": f"{found_count} of {len(copies)}",
            "Other pairs": len(other_pairs),
            "Precision, %": f"{100 * found_count / max(1, found_count + len(other_pairs)):.1f}",
        }
        rows.append(Row(kind, [100 * found_count / len(copies)], notes))
        if other_pairs:
            print(f"Other pairs of {kind!r}: {sorted(set(other_pairs))}")
    print_table(f"Copies of the clips in {source_directory.name}", "Recall, %", rows, compare=False)


def get_cpu_seconds():
    usages = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def measure_cost(source_directory, dataset_name):
    """The signatures are timed on every tenth clip, because a build computes them inside its workers."""
    with tempfile.TemporaryDirectory() as directory:
        start = get_cpu_seconds()
        dataset = vidprep.build_dataset(dataset_name, source_directory, output_directory=directory, workers=1)
        build_seconds = get_cpu_seconds() - start
        start = time.process_time()
        find_duplicate_pairs(read_audited_clips(dataset))
        search_seconds = time.process_time() - start
        sample_seconds = 0
        sampled_clips = dataset.clips()[::10]
        for clip in sampled_clips:
            frames = dataset.read_frames(clip.id)[..., 1].copy()
            start = time.process_time()
            create_clip(clip.id, frames, clip.fps)
            sample_seconds += time.process_time() - start
    signature_seconds = sample_seconds * dataset.description["frames"] / sum(clip.num_frames for clip in sampled_clips)
    parts = {"The build": build_seconds, "Signatures": signature_seconds, "The search": search_seconds}
    rows = [Row(name, [seconds], {"%": f"{100 * seconds / build_seconds:.1f}"}) for name, seconds in parts.items()]
    print_table(f"Building {source_directory.name}", "CPU seconds", rows, compare=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["recall", "cost"])
    parser.add_argument("source", type=Path, help="a directory of short videos")
    parser.add_argument("--every", type=int, default=1, help="copy only one clip in this many")
    parser.add_argument("--dataset", default="folder", help="the recipe with which to build")
    args = parser.parse_args()
    cv2.setNumThreads(0)
    if args.measure == "recall":
        measure_recall(args.source, args.every)
    else:
        measure_cost(args.source, args.dataset)


if __name__ == "__main__":
    main()
