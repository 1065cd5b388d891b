"""Which rank this process is, and which GPU it uses."""

import os
from collections.abc import Collection

import torch
import torch.distributed as dist

from vidprep.errors import UsageError

_UNKNOWN_RANK = -1


def resolve_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """(rank, world_size). A missing value comes from the process group, or else from torchrun's environment."""
    if rank is None or world_size is None:
        if dist.is_available() and dist.is_initialized():
            detected_rank = dist.get_rank()
            detected_world_size = dist.get_world_size()
        else:
            detected_rank = int(os.environ.get("RANK", _UNKNOWN_RANK))
            detected_world_size = int(os.environ.get("WORLD_SIZE", 1))
        if world_size is None:
            world_size = detected_world_size
        if rank is None:
            rank = 0 if world_size == 1 else detected_rank
    if rank == _UNKNOWN_RANK:
        raise UsageError(
            f"world_size is {world_size}, but this process's rank is unknown. "
            "Initialise the process group, or pass rank."
        )
    if not 0 <= rank < world_size:
        raise UsageError(f"rank is {rank}, but must be from 0 to world_size - 1, which is {world_size - 1}.")
    return rank, world_size


def choose_gpu_index(current_index: int, used_indices: Collection[int], rank_index: int) -> int:
    """The trainer's GPU. `used_indices` are the GPUs on which this process has a CUDA context.

    torch reports 0 as the current device both after `set_device(0)` and when nothing was selected. Only the first
    creates a context. Without a selection, the process takes `rank_index`, the GPU of its local rank.
    """
    if current_index != 0:
        return current_index
    return 0 if 0 in used_indices and rank_index not in used_indices else rank_index


def resolve_device(device: torch.device, rank: int) -> torch.device:
    """Add an index to a CUDA device that has none."""
    if device.type != "cuda" or device.index is not None:
        return device
    gpu_count = torch.cuda.device_count()
    rank_index = int(os.environ.get("LOCAL_RANK", rank)) % gpu_count
    return torch.device("cuda", choose_gpu_index(torch.cuda.current_device(), list_used_gpus(), rank_index))


def list_used_gpus() -> list[int]:
    """The GPUs on which this process has a CUDA context. The query does not create one."""
    return [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]
