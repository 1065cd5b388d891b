"""Hugging Face `datasets` reads the shards without vidprep: python examples/with_datasets.py data/demo"""

import io
import json
import sys
from pathlib import Path

import av
from datasets import load_dataset

directory = Path(sys.argv[1])
description = json.loads((directory / "dataset.json").read_text("utf-8"))
# A shard's name starts with its clips' split in the default protocol.
shards = [
    str(directory / shard["path"]) for shard in description["shards"] if shard["path"].startswith("shards/train-")
]

# Unless decoding is off, `datasets` decodes MP4 files itself, which needs torchcodec.
for sample in load_dataset("webdataset", data_files=shards, split="train", streaming=True).decode(False):
    # The frames are joined JPEGs, or with `--store video` an MP4 file. FFmpeg decodes both.
    video_bytes = sample["mjpeg"] if "mjpeg" in sample else sample["mp4"]["bytes"]
    with av.open(io.BytesIO(video_bytes)) as container:
        frame = next(container.decode(video=0)).to_image()
    print(sample["json"]["id"], description["classes"][sample["cls"]], frame.size)
