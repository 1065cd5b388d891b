"""The batches that are being loaded ahead of the consumer, and the threads that load them."""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress

import torch

from vidprep.dataset import Dataset
from vidprep.loaders.backend import Backend, PendingBatch
from vidprep.loaders.plan import BatchPartition, Planner
from vidprep.loaders.reading import PlannedBatch, attach_packet_readers
from vidprep.storage import MAX_CONNECTIONS

# The memory limit for batches that the consumer has not requested yet. A larger batch is loaded only on demand.
MAX_PREFETCH_BYTES = 512 * 2**20
_STOP_TIMEOUT_SECONDS = 2.0

_prefetchers: "weakref.WeakSet[Prefetcher]" = weakref.WeakSet()


class Prefetcher:
    """Loads one rank's batches in order, from `position` in `epoch`. Training continues into the following epochs."""

    def __init__(
        self,
        data: Dataset,
        planner: Planner,
        partition: BatchPartition,
        backend: Backend,
        batch_bytes: int,
        epoch: int,
        position: int,
    ) -> None:
        self._data = data
        self._planner = planner
        self._partition = partition
        self._backend = backend
        self._prefetch_depth = min(backend.prefetch_depth, MAX_PREFETCH_BYTES // batch_bytes)
        thread_prefix = f"vidprep-decode-{id(self):x}"
        self._decode_executor = ThreadPoolExecutor(backend.thread_count, thread_prefix)
        self._fetch_executor = ThreadPoolExecutor(MAX_CONNECTIONS, "vidprep-fetch")
        self._pending_batches: deque[PendingBatch] = deque()
        self._start_epoch(epoch, position)
        # It also runs when this object is garbage-collected.
        self.close = weakref.finalize(
            self, _stop_threads, self._decode_executor, self._fetch_executor, thread_prefix, os.getpid()
        )
        _prefetchers.add(self)

    def take_batch(self, epoch: int) -> PendingBatch:
        """The next batch, which is in `epoch`. Its jobs may still be running."""
        while len(self._pending_batches) <= self._prefetch_depth:
            if planned := next(self._planned_batches, None):
                # A tensor from inference mode could not be written by other threads, nor be trained on later.
                with torch.inference_mode(False):
                    batch = self._backend.start_batch(planned.clips, planned.read_packets, self._decode_executor)
                self._pending_batches.append(batch)
            elif self._planner.train and self._planned_epoch <= epoch:
                self._start_epoch(self._planned_epoch + 1, 0)
            else:
                break
        return self._pending_batches.popleft()

    def wait_until_idle(self) -> None:
        for batch in list(self._pending_batches):
            for job in batch.jobs:
                with suppress(CancelledError):
                    job.exception()  # This waits, but leaves the job's error for the consumer.

    def _start_epoch(self, epoch: int, position: int) -> None:
        plans = self._planner.generate_batches(epoch, self._partition, position)
        self._planned_epoch = epoch
        self._planned_batches: Iterator[PlannedBatch] = attach_packet_readers(self._data, plans, self._fetch_executor)


def _stop_threads(
    decode_executor: ThreadPoolExecutor, fetch_executor: ThreadPoolExecutor, thread_prefix: str, process_id: int
) -> None:
    if os.getpid() != process_id:  # A forked child has the executors, but not their threads.
        return
    fetch_executor.shutdown(wait=False, cancel_futures=True)
    decode_executor.shutdown(wait=False, cancel_futures=True)
    # The garbage collector can run this on any thread, even one that the decoding threads are waiting for, such as
    # fsspec's event loop. A join without a timeout would then deadlock.
    deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
    for thread in threading.enumerate():
        if thread.name.startswith(thread_prefix) and thread is not threading.current_thread():
            thread.join(max(0, deadline - time.monotonic()))


def _wait_for_prefetchers() -> None:
    """A child that is forked during decoding could inherit a library's lock that no thread will release."""
    for prefetcher in list(_prefetchers):
        prefetcher.wait_until_idle()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_prefetchers, after_in_child=_prefetchers.clear)
