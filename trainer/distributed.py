"""The device and the processes of a run: one process, or all ranks of a process group."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from vidprep.errors import ResourceError, UsageError

_process_group_numbers = itertools.count()


@dataclass(frozen=True)
class DistributedContext:
    """This process's device and rank. The collective operations also work for one process with no process group."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_primary(self) -> bool:
        """Only the primary rank prints, and accesses the run directory."""
        return self.rank == 0

    def gather_objects[T](self, value: T) -> list[T]:
        """Every rank's `value`, in rank order."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast_result[T](self, function: Callable[[], T]) -> T:
        """Call `function` on the primary rank only, and return its result on every rank."""
        values: list[Any] = [function() if self.is_primary else None]
        if self.world_size > 1:
            dist.broadcast_object_list(values)
        result: T = values[0]
        return result

    def sum_rows(self, rows: list[list[float]]) -> list[list[float]]:
        """The element-wise sum over ranks."""
        if self.world_size == 1:
            return rows
        values = torch.tensor(rows, dtype=torch.float64, device=self.device)
        dist.all_reduce(values)
        return values.tolist()

    def broadcast_buffers(self, model: torch.nn.Module) -> None:
        if self.world_size > 1:
            for buffer in model.buffers():
                dist.broadcast(buffer, 0)


def select_device(requested_device: str | torch.device | None) -> torch.device:
    """The default is the GPU of this local rank, or else the CPU. A GPU becomes the current CUDA device."""
    device_name = str(requested_device or ("cuda" if torch.cuda.is_available() else "cpu"))
    try:
        device = torch.device(device_name)
    except RuntimeError:
        raise UsageError(f"device is {device_name!r}, but must be a torch device, such as cpu or cuda:0.") from None
    try:
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise ResourceError(f"Cannot use the device {device_name!r} ({cause}). Try cpu, or fewer ranks.") from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


@contextmanager
def init_distributed(requested_device: str | torch.device | None) -> Iterator[DistributedContext]:
    """Use the caller's process group if there is one. Otherwise, under torchrun, create one for the `with` block."""
    device = select_device(requested_device)
    if dist.is_available() and dist.is_initialized():
        yield DistributedContext(device, dist.get_rank(), dist.get_world_size())
        return
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield DistributedContext(device)
        return
    store, rank, world_size = _connect_to_store()
    # The store outlives a process group. Without a new prefix, a second group would read the first one's addresses.
    prefix = f"vidprep-{next(_process_group_numbers)}"
    group_store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=group_store, rank=rank, world_size=world_size)
    yield DistributedContext(device, rank, world_size)
    # Not after an exception: the other ranks may be inside a collective operation, and this rank must exit.
    dist.barrier()
    dist.destroy_process_group()


@cache
def _connect_to_store() -> tuple[Any, int, int]:
    """The rendezvous store, the rank and the world size, from torchrun's environment variables."""
    connection: tuple[Any, int, int] = next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
    return connection
