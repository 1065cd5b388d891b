"""Pass a long video's frame index from the probe that built it to the workers that encode its cuts."""

import pickle
from pathlib import Path
from typing import BinaryIO

from vidprep.media import FrameIndex

# A shorter video is indexed again by the one worker that encodes it, which costs less than a file.
_MIN_SAVED_FRAME_COUNT = 250


def save_index_if_long(index: FrameIndex, path: Path) -> None:
    if len(index) >= _MIN_SAVED_FRAME_COUNT:
        with path.open("wb") as file:
            pickle.dump(index, file, pickle.HIGHEST_PROTOCOL)


def read_index(file: BinaryIO) -> FrameIndex:
    """Only for a file that this build wrote: it empties the directory of these files when it starts."""
    index: FrameIndex = pickle.load(file)
    return index
