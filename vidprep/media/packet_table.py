"""What is known about each packet of a video stream without decoding it."""

from dataclasses import dataclass
from typing import Final

import numpy as np
from numpy.typing import NDArray

# FFmpeg's own value for a timestamp that is absent.
NO_TIMESTAMP = -(2**63)
NO_POSITION = -1


class PacketFlag:
    """The bits of `PacketTable.flags`. They are plain integers, because `enum.IntFlag` is slow in a loop."""

    # No frame from this one on, in display order, refers to an earlier packet. Corruption ends here.
    KEYFRAME: Final = 1 << 0
    # A keyframe from which decoding gives the same pixels as decoding from the start of the file.
    SEEK_POINT: Final = 1 << 1
    # A keyframe of an open GOP: the frames that follow it but are displayed before it refer to the previous GOP.
    OPEN_GOP: Final = 1 << 2
    # One of those frames.
    LEADING: Final = 1 << 3
    # The container or the bitstream says that decoding can begin here, which is weaker than KEYFRAME.
    ENTRY_POINT: Final = 1 << 4
    # A B-frame, so display order may differ from decode order.
    BIDIRECTIONAL: Final = 1 << 5
    # No other frame refers to this one.
    DISPOSABLE: Final = 1 << 6
    # It has only headers, or a frame that is used as a reference and never displayed.
    NO_OUTPUT: Final = 1 << 7
    # Only decoding can tell whether it gives a frame.
    UNKNOWN_OUTPUT: Final = 1 << 8
    # It may hold only one field of an interlaced frame.
    FIELD: Final = 1 << 9
    # Its frame is not part of the video: an edit list excludes it, or its references precede the start of the file.
    DISCARDED: Final = 1 << 10
    # Part of its data, or a frame that it refers to, is missing.
    CORRUPT: Final = 1 << 11
    # At least one packet before this one is missing.
    FOLLOWS_LOSS: Final = 1 << 12
    # The fields of the `Orientation` that H.264 and HEVC can state in the bitstream.
    TRANSPOSE: Final = 1 << 13
    FLIP_X: Final = 1 << 14
    FLIP_Y: Final = 1 << 15
    ORIENTATION: Final = TRANSPOSE | FLIP_X | FLIP_Y


@dataclass(frozen=True, eq=False)
class PacketTable:
    """One element of each array for each packet, in decode order. A packet's index is its index in these arrays."""

    flags: NDArray[np.uint16]
    sizes: NDArray[np.int32]
    # Byte offsets in the file, or NO_POSITION.
    positions: NDArray[np.int64]
    # Presentation timestamps as the container has them, or NO_TIMESTAMP.
    pts: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.flags)

    def has_flag(self, flag: int) -> NDArray[np.bool_]:
        """For each packet, whether it has any of the bits of `flag`."""
        return np.not_equal(self.flags & flag, 0)
