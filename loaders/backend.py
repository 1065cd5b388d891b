"""The interface between the loader and a backend."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import torch

from vidprep.dataset import Dataset, Packets
from vidprep.errors import CorruptDataError, ResourceError
from vidprep.preprocessing import ClipPlan, FrameDecodeError

# Returns the encoded frames of a slice of a batch's clips. It blocks until they are read.
PacketReader = Callable[[slice], list[Packets]]


class PendingBatch(NamedTuple):
    clips: Sequence[ClipPlan]
    jobs: Sequence[Future[None]]
    # Call it after the jobs succeed. It returns [B, V, T, 3, H, W], ready for the calling thread's CUDA stream.
    get_video: Callable[[], torch.Tensor]


class Backend(Protocol):
    # How many threads the executor needs, and how many batches must be in flight to keep them busy.
    thread_count: int
    prefetch_depth: int

    def start_batch(
        self, clips: Sequence[ClipPlan], read_packets: PacketReader, executor: Executor
    ) -> PendingBatch: ...


class BackendError(Exception):
    """A backend failed on `clips`, although their frames are valid."""

    def __init__(self, clips: Sequence[ClipPlan], cause: object) -> None:
        super().__init__(str(cause))
        self.clips = clips


@contextmanager
def name_failed_clips(dataset: Dataset) -> Iterator[None]:
    """Translate a backend's errors, which identify clips by index row, into messages with clip ids."""
    try:
        yield
    except FrameDecodeError as error:
        raise CorruptDataError(
            f"Cannot decode {dataset.describe_clip(error.clip.row)}: {error}. Its checksum is correct, so it was "
            "stored that way. Check its source file, and build the dataset again in a new directory."
        ) from error
    except BackendError as error:
        clip_ids = ", ".join(repr(dataset.index.get_id(clip.row)) for clip in error.clips)
        raise ResourceError(
            f"DALI failed while loading {clip_ids} from {dataset.path}: {error}. The frames decode on the CPU. "
            "Check that the GPU has free memory, or use backend='cpu'."
        ) from error
