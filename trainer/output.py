"""JSON files, as all of the trainer's commands write them."""

import json
from pathlib import Path

from vidprep.storage import write_atomic


def write_json(path: Path, content: object) -> None:
    write_atomic(path, json.dumps(content, indent=1, allow_nan=False).encode() + b"\n")
