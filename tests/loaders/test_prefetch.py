"""Prefetching: what is loaded in advance, its memory limits, and its threads."""

import gc
import threading
from collections import Counter

import pytest
import torch
from helpers import are_batches_equal, wait_until
from http_server import serve_directory

from vidprep.dataset import Dataset
from vidprep.loaders import ClipLoader, prefetch, reading


@pytest.fixture
def read_rows(monkeypatch):
    """The index row of every clip that is read from now on."""
    wait_for_prefetching()  # Of loaders from earlier tests.
    rows = []
    read_packets = Dataset.read_packets

    def record_read(data, row, frames):
        rows.append(row)
        return read_packets(data, row, frames)

    monkeypatch.setattr(Dataset, "read_packets", record_read)
    return rows


def wait_for_prefetching():
    for prefetcher in list(prefetch._prefetchers):
        prefetcher.wait_until_idle()


def test_the_next_training_epoch_is_prefetched_and_not_read_again(loader_factory, mixed_size_dataset, read_rows):
    clip_loader = loader_factory(mixed_size_dataset, workers=2)
    list(clip_loader)
    wait_for_prefetching()
    prefetched_ids = {mixed_size_dataset.index.get_id(row) for row, count in Counter(read_rows).items() if count > 1}
    prefetched_count = len(read_rows) - 20
    second_epoch = list(clip_loader)
    wait_for_prefetching()
    assert set(second_epoch[0]["id"]) <= prefetched_ids
    assert len(read_rows) == 2 * 20 + prefetched_count


def test_evaluation_reads_nothing_beyond_its_epoch(loader_factory, mixed_size_dataset, read_rows):
    list(loader_factory(mixed_size_dataset, train=False))
    wait_for_prefetching()
    assert sorted(read_rows) == list(range(20))


def test_prefetched_batches_are_discarded_if_the_epoch_position_or_rank_changes(
    loader_factory, mixed_size_dataset, monkeypatch
):
    def load_epoch_with_new_loader(epoch):
        new_loader = loader_factory(mixed_size_dataset)
        new_loader.set_epoch(epoch)
        return list(new_loader)

    clip_loader = loader_factory(mixed_size_dataset)
    list(clip_loader)
    clip_loader.set_epoch(5)
    assert are_batches_equal(list(clip_loader), load_epoch_with_new_loader(5))
    clip_loader.load_state_dict(clip_loader.state_dict() | {"position": 8})
    assert are_batches_equal(list(clip_loader), load_epoch_with_new_loader(6)[2:])
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert are_batches_equal(list(clip_loader), load_epoch_with_new_loader(7))


@pytest.mark.parametrize(("limit_in_batches", "expected_clips"), [(0.5, 2), (1.5, 4), (2, 6)])
def test_batches_in_flight_are_bounded_in_bytes(
    limit_in_batches, expected_clips, loader_factory, mixed_size_dataset, read_rows, monkeypatch
):
    batch_bytes = 2 * 8 * 3 * 32 * 32
    monkeypatch.setattr(prefetch, "MAX_PREFETCH_BYTES", int(limit_in_batches * batch_bytes))
    batches = iter(loader_factory(mixed_size_dataset, batch_size=2, workers=8))
    assert next(batches)["video"].nbytes == batch_bytes
    wait_for_prefetching()
    assert len(read_rows) == expected_clips
    assert len(list(batches)) == 9


def test_remote_requests_in_flight_are_bounded_in_bytes(mixed_size_dataset, read_rows, monkeypatch):
    monkeypatch.setattr(prefetch, "MAX_PREFETCH_BYTES", 0)
    monkeypatch.setattr(reading, "_MAX_BYTES_AHEAD", 0)
    with serve_directory(mixed_size_dataset.path) as server:
        batches = iter(ClipLoader(server.url, "train", 2, size=32))
        next(batches)
        assert len(read_rows) == 2
        assert len(list(batches)) == 9


def test_dropping_a_loader_stops_its_prefetching_threads(loader_factory, mixed_size_dataset):
    gc.collect()
    threads_before = set(threading.enumerate())
    clip_loader = loader_factory(mixed_size_dataset)
    list(clip_loader)
    assert set(threading.enumerate()) - threads_before
    del clip_loader
    assert not set(threading.enumerate()) - threads_before


def test_an_iterator_can_be_dropped_on_a_thread_that_its_workers_are_waiting_for(mixed_size_dataset, monkeypatch):
    worker_is_blocked = threading.Event()
    iterator_is_dropped = threading.Event()
    first_row = mixed_size_dataset.get_rows("train")[0]
    read_packets = Dataset.read_packets
    wait_results = []

    def read_after_drop(data, row, frames):
        if row != first_row:
            worker_is_blocked.set()
            wait_results.append(iterator_is_dropped.wait(20))
        return read_packets(data, row, frames)

    monkeypatch.setattr(Dataset, "read_packets", read_after_drop)
    monkeypatch.setattr(prefetch, "_STOP_TIMEOUT_SECONDS", 0.1)
    batches = iter(ClipLoader(mixed_size_dataset, "train", 1, train=False, size=32, backend="cpu", workers=1))
    next(batches)
    assert worker_is_blocked.wait(20)
    del batches
    iterator_is_dropped.set()
    assert wait_until(lambda: wait_results) == [True]


def test_batches_from_inference_mode_can_be_trained_on_later(loader_factory, mixed_size_dataset):
    clip_loader = loader_factory(mixed_size_dataset, dtype=torch.float32)
    with torch.inference_mode():
        list(clip_loader)
    weight = torch.ones((), device=clip_loader.device, requires_grad=True)
    video = next(iter(clip_loader))["video"]
    (weight * video).sum().backward()
    torch.testing.assert_close(weight.grad, video.sum())
