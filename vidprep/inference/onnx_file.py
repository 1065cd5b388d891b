"""What vidprep stores in an .onnx file besides the network: its metadata and a checksum. See docs/onnx.md."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from vidprep.errors import CorruptDataError, UsageError, check_format_version
from vidprep.inference.input_spec import InputSpec
from vidprep.inference.model import TrainingData

FORMAT_VERSION = 1
PRODUCER_NAME = "vidprep"
INPUT_NAME = "video"
OUTPUT_NAME = "logits"
METADATA_KEY = "vidprep"
# The last entry of the file. Its value, the file's last bytes, is the SHA-256 of all bytes before it.
CHECKSUM_KEY = "vidprep.sha256"
CHECKSUM_LENGTH = 64
# `producer_name` is the second field of an ONNX file, so even a truncated file has it within this many bytes.
_HEADER_LENGTH = 32


class OnnxMetadata(NamedTuple):
    input_spec: InputSpec
    training_data: TrainingData
    is_run_finished: bool


def serialize_metadata(metadata: OnnxMetadata) -> str:
    spec = metadata.input_spec
    training_data = metadata.training_data
    content = {
        "format_version": FORMAT_VERSION,
        "classes": spec.classes,
        "input": {
            "segments": spec.segments,
            "frames_per_segment": spec.frames_per_segment,
            "frame_gap_seconds": spec.frame_gap_seconds,
            "size": spec.size,
            "views": spec.views,
            "sampling": spec.sampling,
            "stride": spec.stride,
            "layout": spec.layout,
            "mean": spec.mean,
            "std": spec.std,
        },
        "training_data": {
            "short_side": training_data.short_side,
            "quality": training_data.quality,
            "fps": training_data.fps,
            "clip_seconds": training_data.clip_seconds,
            "longest_seconds": training_data.longest_seconds,
            "allows_flipped_views": training_data.allows_flipped_views,
            "seen_hashes": sorted(training_data.seen_hashes),
        },
        "run_finished": metadata.is_run_finished,
    }
    return json.dumps(content)


def parse_metadata(text: str, source_name: str) -> OnnxMetadata:
    content = json.loads(text)
    check_format_version(source_name, content["format_version"], FORMAT_VERSION)
    stored_input = content["input"]
    stored_data = content["training_data"]
    size = stored_input["size"]
    input_spec = InputSpec(
        classes=tuple(content["classes"]),
        segments=stored_input["segments"],
        frames_per_segment=stored_input["frames_per_segment"],
        frame_gap_seconds=stored_input["frame_gap_seconds"],
        size=size if isinstance(size, int) else tuple(size),
        views=stored_input["views"],
        sampling=stored_input["sampling"],
        stride=stored_input["stride"],
        layout=stored_input["layout"],
        mean=tuple(stored_input["mean"]),
        std=tuple(stored_input["std"]),
    )
    training_data = TrainingData(
        short_side=stored_data["short_side"],
        quality=stored_data["quality"],
        fps=stored_data["fps"],
        clip_seconds=stored_data["clip_seconds"],
        longest_seconds=stored_data["longest_seconds"],
        allows_flipped_views=stored_data["allows_flipped_views"],
        seen_hashes=frozenset(stored_data["seen_hashes"]),
    )
    return OnnxMetadata(input_spec, training_data, content["run_finished"])


def compute_checksum(content: bytes) -> bytes:
    """The value that the last `CHECKSUM_LENGTH` bytes of `content` must have."""
    return hashlib.sha256(memoryview(content)[:-CHECKSUM_LENGTH]).hexdigest().encode()


def read_onnx_file(path: Path) -> bytes:
    """The verified content. ONNX has no checksum of its own, so damaged weights would give wrong scores silently."""
    content = path.read_bytes()
    if content[-CHECKSUM_LENGTH:] == compute_checksum(content):
        return content
    has_vidprep_header = PRODUCER_NAME.encode() in content[:_HEADER_LENGTH]
    if not content or has_vidprep_header or CHECKSUM_KEY.encode() in content:
        raise CorruptDataError(
            f"{path} is damaged or was modified: its checksum does not match. Copy it again, or export it again."
        )
    raise UsageError(
        f"{path} was not written by vidprep, so its classes and preprocessing are unknown. "
        "Create the file with: vidprep export RUN --format onnx"
    )
