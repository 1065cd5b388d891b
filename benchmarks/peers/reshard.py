"""Unpack Something-Something's multipart archive with tar, then write WebDataset shards on all cores.

Usage: reshard.py PARTS_DIRECTORY OUTPUT_DIRECTORY frames|clips

With `frames`, each frame is a member of the shard, as in webdataset's own examples.
With `clips`, a clip's frames are one pickled member, which is faster to write.
"""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import webdataset

SHARD_COUNT = 32


def unpack_parts(parts_directory, output_directory):
    output_directory.mkdir(parents=True)
    with subprocess.Popen(["cat", *sorted(parts_directory.glob("20bn-*"))], stdout=subprocess.PIPE) as cat_process:
        subprocess.run(["tar", "-xz", "-C", output_directory], stdin=cat_process.stdout, check=True)


def read_training_labels(parts_directory):
    classes = (parts_directory / "something-something-v1-labels.csv").read_text().splitlines()
    label_by_id = {}
    for line in (parts_directory / "something-something-v1-train.csv").read_text().splitlines():
        clip_id, class_name = line.split(";")
        label_by_id[clip_id] = classes.index(class_name)
    return label_by_id


def write_shard(shard_path, clip_directories, label_by_id, member_layout):
    with webdataset.TarWriter(str(shard_path)) as writer:
        for directory in clip_directories:
            frames = {name: Path(directory, name).read_bytes() for name in sorted(os.listdir(directory))}
            members = frames if member_layout == "frames" else {"pyd": list(frames.values())}
            writer.write({"__key__": directory.name, "cls": label_by_id.get(directory.name, -1), **members})


def main():
    parts_directory, output_directory = map(Path, sys.argv[1:3])
    member_layout = sys.argv[3]
    unpack_parts(parts_directory, output_directory / "unpacked")
    label_by_id = read_training_labels(parts_directory)
    clip_directories = sorted(output_directory.glob("unpacked/*/*"))
    jobs = []
    for shard_index in range(SHARD_COUNT):
        shard_path = output_directory / f"{shard_index}.tar"
        jobs.append((shard_path, clip_directories[shard_index::SHARD_COUNT], label_by_id, member_layout))
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        pool.starmap(write_shard, jobs)


if __name__ == "__main__":
    main()
