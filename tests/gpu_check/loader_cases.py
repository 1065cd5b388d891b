"""Cases about the pixels, the order and the ownership of batches."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import torch

from gpu_check.data import JPEG_KINDS
from gpu_check.environment import load_epoch
from vidprep import VidprepError, open_dataset
from vidprep.dataset import Dataset
from vidprep.loaders import ClipLoader
from vidprep.loaders.cpu import CpuBackend
from vidprep.loaders.dali import DaliBackend
from vidprep.loaders.options import ClipOptions
from vidprep.loaders.placement import list_used_gpus
from vidprep.loaders.prefetch import MAX_PREFETCH_BYTES
from vidprep.preprocessing import ClipPlan, FrameSize
from vidprep.preprocessing.crops import Crop, needs_antialiasing
from vidprep.preprocessing.training_crops import TRAINING_POSITIONS

# Between the backends, in levels of 0 to 255. docs/loaders.md states the mean.
GPU_PIXEL_TOLERANCE = {"mean": 2, "maximum": 32}
CPU_PIXEL_TOLERANCE = {"mean": 0.1, "maximum": 1}


def assert_backends_agree(video, expected, names):
    """`names` has one entry for each clip. Returns a note with the largest differences."""
    differences = (video.cpu().float() - expected).abs().flatten(1)
    means, maxima = differences.mean(1).tolist(), differences.amax(1).tolist()
    tolerance = GPU_PIXEL_TOLERANCE if video.is_cuda else CPU_PIXEL_TOLERANCE
    failures = [
        (name, mean, maximum)
        for name, mean, maximum in zip(names, means, maxima, strict=True)
        if mean >= tolerance["mean"] or maximum > tolerance["maximum"]
    ]
    assert not failures, f"(clip, mean, maximum): {failures[:40]}"
    return f"the worst clip differs by {max(means):.2f} levels on average, and the worst pixel by {max(maxima):.0f}"


def check_evaluation_is_independent_of_the_batch(environment):
    """Evaluation gives a clip the same pixels in any batch"""
    for dataset, backend in itertools.product(("kinds", "frames", "video"), environment.backends):
        for views in ("centre", "whole"):
            options = {"train": False, "views": views, "size": 112}
            expected = load_epoch(environment.create_loader(dataset, backend, 1, workers=1, **options))
            for batch_size in (3, 16, 64) if environment.has_gpu else (16,):
                video = load_epoch(environment.create_loader(dataset, backend, batch_size, **options))
                assert video.equal(expected), (dataset, backend, views, batch_size)


def check_every_crop(environment):
    """Both backends agree on every training crop's shape, position and flip"""
    environment.require_dali()
    # From 256 pixels to 112, the larger shapes are antialiased.
    return "; ".join(f"size {size}, {compare_every_crop(environment, size)}" for size in (224, 112))


def compare_every_crop(environment, size):
    data = open_dataset(environment.data_directory / "kinds")
    options = ClipOptions(segments=2, size=size, dtype=torch.uint8)
    plans, names = [], []
    for row, clip in enumerate(data.clips()):
        if clip.id.startswith("train/420/") and (environment.has_gpu or clip.width == 341):
            for shape_index, position_index in itertools.product(range(10), range(len(TRAINING_POSITIONS))):
                draws = (shape_index + 0.5) / 10, (position_index + 0.5) / len(TRAINING_POSITIONS)
                box = options.training_crop.choose_box(FrameSize(clip.height, clip.width), options.output_size, draws)
                crop = Crop.from_box(box, flip=(shape_index + position_index) % 2 == 1)
                plans.append(ClipPlan(clip.width, clip.height, frames=[0, 1], crops=(crop,), row=row))
                names.append((clip.id, crop.region))

    def load_plans(backend):
        packets = [data.read_packets(plan.row, plan.frames) for plan in plans]
        with ThreadPoolExecutor(backend.thread_count) as executor:
            pending = backend.start_batch(plans, packets.__getitem__, executor)
            for job in pending.jobs:
                job.result()
        return pending.get_video()

    can_antialias = any(needs_antialiasing(plan.crops[0].window, options.output_size) for plan in plans)
    video = load_plans(
        DaliBackend(options, len(plans), environment.device, 4, is_jpeg=True, can_antialias=can_antialias)
    )
    expected = load_plans(CpuBackend(options, len(plans), torch.device("cpu"), 4, pinned=False))
    return f"{len(plans)} crops: {assert_backends_agree(video, expected, names)}"


def check_jpeg_kinds(environment):
    """Both backends agree on 4:2:0, 4:2:2, 4:4:4, grey, CMYK and progressive JPEGs of 8, 17 and 341 pixels"""
    environment.require_dali()
    videos, expected, names = [], [], []
    for options in ({"train": False}, {"train": False, "views": "square"}, {"flip": True}):
        loader = environment.create_loader("kinds", "dali", 8, **options)
        assert set(loader.classes) == set(JPEG_KINDS)
        for batch in loader:
            videos.append(batch["video"])
            names += batch["id"]
        expected.append(load_epoch(environment.create_loader("kinds", "cpu", 8, device="cpu", **options)))
    return assert_backends_agree(torch.cat(videos), torch.cat(expected), names)


def check_batch_options(environment):
    """Both backends agree on each kind of training crop, non-square sizes, runs of frames and several training views"""
    environment.require_dali()
    cases = [
        ("frames", {"crop": "random_resized", "size": (96, 160), "flip": True}),
        ("frames", {"crop": "short_side_jitter", "frames_per_segment": 2}),
        # The views of a clip share some of its 12 frames, and in `kinds` all 4. Those strips are copied.
        ("frames", {"num_views": 2, "flip": True}),
        ("frames", {"num_views": 3, "crop": "random_resized", "size": 112}),
        ("kinds", {"num_views": 2, "crop": "whole_frame", "size": (128, 224)}),
        ("frames", {"num_views": 2, "segments": 1, "size": 64}),
        ("video", {"num_views": 2, "size": (128, 224)}),
        ("frames", {"train": False, "views": "stretch", "size": (112, 192)}),
        ("frames", {"train": False, "views": "accurate", "size": (128, 224), "frames_per_segment": 2}),
    ]
    batch_count = 4 if environment.has_gpu else 1
    notes = []
    for dataset, options in cases:
        loader = environment.create_loader(dataset, "dali", **options)
        cpu_loader = environment.create_loader(dataset, "cpu", device="cpu", **options)
        for batch, expected in itertools.islice(zip(loader, cpu_loader, strict=True), batch_count):
            assert batch["id"] == expected["id"], options
            names = [(clip_id, options) for clip_id in batch["id"]]
            notes.append(assert_backends_agree(batch["video"], expected["video"], names))
    return f"{len(notes)} batches: {max(notes)}"


def check_busy_streams(environment):
    """A batch that is dropped while a busy stream has yet to read it is not overwritten"""
    environment.require_gpu()
    for backend in environment.backends:
        expected = load_epoch(environment.create_loader("frames", backend, 2))
        for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
            copies = []
            with torch.cuda.stream(stream):
                for batch in environment.create_loader("frames", backend, 2):
                    torch.cuda._sleep(40_000_000)
                    copies.append(batch["video"].clone())
            torch.cuda.synchronize()
            assert torch.cat(copies).cpu().equal(expected), (backend, stream)


def check_kept_batches(environment):
    """64 batches that are kept are not overwritten, and prefetching across epochs changes no batch"""
    for backend in environment.backends:
        loader = environment.create_loader("frames", backend, 2, size=64)
        kept = [batch["video"] for _ in range(2) for batch in loader]
        expected = []
        for epoch in range(2):
            new_loader = environment.create_loader("frames", backend, 2, size=64, workers=1)
            new_loader.set_epoch(epoch)
            expected.append(load_epoch(new_loader))
        assert len(kept) == 64
        assert torch.cat(kept).cpu().equal(torch.cat(expected)), backend


class DatasetWithBadFrame(Dataset):
    """Passes one frame of row 5 through `corrupt`, after its checksum has been verified."""

    corrupt = None

    def read_packets(self, row, frames):
        packets = super().read_packets(row, frames)
        if row == 5:
            packets.data[frames[1]] = self.corrupt(packets.data[frames[1]])
        return packets


def check_undecodable_frames(environment):
    """A frame that does not decode raises an error that names its clip, and the next batch loads"""
    corruptions = {
        "no JPEG": lambda jpeg: bytes(len(jpeg)),
        "half a header": lambda jpeg: jpeg[:300],
        "another size": lambda jpeg: jpeg.replace(b"\x08\x01\x00\x01\x40", b"\x08\x00\x80\x00\x80", 1),
        "a missing Huffman table": lambda jpeg: jpeg.replace(b"\x03\x01\x00\x02\x11", b"\x03\x01\x33\x02\x11", 1),
        "a missing quantisation table": lambda jpeg: jpeg.replace(b"\x03\x01\x22\x00", b"\x03\x01\x22\x03", 1),
    }
    data = DatasetWithBadFrame(environment.data_directory / "frames")
    for backend in environment.backends:
        options = {"train": False, "size": 64}
        expected = load_epoch(environment.create_loader("frames", backend, **options))
        loader = environment.create_loader(data, backend, **options)
        for name, corrupt in corruptions.items():
            data.corrupt = corrupt
            batches = iter(loader)
            assert next(batches)["video"].cpu().equal(expected[:4])
            try:
                next(batches)
            except VidprepError as error:
                assert f"Cannot decode the clip {data.index.get_id(5)!r}" in str(error), (backend, name, error)
            else:
                raise AssertionError(f"The {backend} backend loaded a frame with {name}.")
            assert load_epoch(batches).equal(expected[8:]), (backend, name)


def check_prefetch_memory(environment):
    """The batches in flight are bounded in bytes with dense views"""
    environment.require_gpu()
    peaks = []
    for backend in environment.backends:
        options = {"train": False, "views": "dense", "segments": 8, "dtype": torch.float32, "workers": 8}
        torch.cuda.reset_peak_memory_stats()
        for batch in itertools.islice(environment.create_loader("frames", backend, 1, **options), 12):
            batch_bytes = batch["video"].nbytes
        del batch
        peaks.append(torch.cuda.max_memory_allocated())
        # The consumer holds one batch while it waits for the next.
        assert peaks[-1] <= MAX_PREFETCH_BYTES + 2 * batch_bytes, (backend, peaks)
    return f"at most {max(peaks) / 2**20:.0f} MiB, with batches of {batch_bytes / 2**20:.0f} MiB"


def check_device_selection(environment):
    """Creating a loader does not initialise CUDA, `set_device(0)` is detected, and the loader reports its backend"""
    environment.require_gpu()
    environment.require_dali()
    loader = ClipLoader(environment.data_directory / "frames", "train", 4)
    assert loader.device == torch.device("cuda:0")
    assert list_used_gpus() == []
    torch.cuda.set_device(0)
    assert list_used_gpus() == [0]
    assert (loader.backend, loader.backend_reason) == ("dali", "DALI works on cuda:0")
    assert next(iter(loader))["video"].device == loader.device
