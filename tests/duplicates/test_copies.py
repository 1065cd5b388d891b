"""The kinds of copy that the leak audit finds, on signatures that are computed in this process."""

import os
from collections import Counter
from functools import partial

import cv2
import numpy as np
import pytest
from scenes import FRAME_SIZE, generate_scene

from vidprep.duplicates import (
    AuditedClip,
    SignatureBuilder,
    create_excerpt,
    find_copies,
    find_duplicate_pairs,
    get_reduction_factor,
    match,
    parallel,
    search,
)
from vidprep.duplicates.signature import Signature
from vidprep.errors import ResourceError
from vidprep.manifests import merge_groups

EVENT_COUNT = 6


def generate_event(seed, frame_count=40, **options):
    """Grey frames from one fixed camera."""
    images = generate_scene(seed, frame_count, background_seed=0, **({"disc_count": 2, "radius": 9} | options))
    return np.array([cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in images])


def create_clip(frames, fps=25):
    builder = SignatureBuilder(fps)
    _, height, width = frames.shape
    factor = get_reduction_factor(width, height)
    for frame in frames:
        frame = np.ascontiguousarray(frame[: height // factor * factor, : width // factor * factor])
        reduced_frame = cv2.resize(frame, (width // factor, height // factor), interpolation=cv2.INTER_AREA)
        builder.add_frame(reduced_frame, (width, height))
    return AuditedClip(digest="", read_signature=builder.finish, num_frames=len(frames))


def find_pairs(clips, **options):
    clips = {clip_id: clip._replace(digest=clip_id) for clip_id, clip in clips.items()}
    return {(pair.a, pair.b): pair for pair in find_duplicate_pairs(clips, **options)}


def add_noise(frames, seed):
    noise = np.random.default_rng(seed).integers(-3, 4, frames.shape, np.int16)
    return (frames + noise).clip(0, 255).astype(np.uint8)


def resample(frames, step):
    return frames[np.arange(0.5, len(frames), step).astype(int)]


def add_caption(frames, pixels_per_frame=0):
    frames = frames.copy()
    frames[:, 6:22, 150:186] = 240
    frames[:, 124:] = 20
    for index, frame in enumerate(frames):
        text = "BREAKING NEWS AT TEN " if pixels_per_frame or index < 20 else "Watch this "
        cv2.putText(frame, text * 3, (4 - pixels_per_frame * index, 139), 0, 0.5, 255, 1)
    return frames


# Each returns the frames and the rate of a copy of 25 frames a second.
EDITS = {
    "mirrored": lambda frames: (frames[:, :, ::-1], 25),
    "cropped-centre": lambda frames: (frames[:, 11:-11, 14:-14], 25),
    "cropped-corner": lambda frames: (frames[:, 21:, :-28], 25),
    "letterboxed": lambda frames: (np.pad(frames, [(0, 0), (37, 37), (0, 0)]), 25),
    "pillarboxed": lambda frames: (np.pad(frames, [(0, 0), (0, 0), (61, 61)]), 25),
    "white-bars": lambda frames: (np.pad(frames, [(0, 0), (0, 0), (40, 40)], constant_values=255), 25),
    "rescaled": lambda frames: (np.array([cv2.resize(frame, (150, 84)) for frame in frames]), 25),
    "lower-rate": lambda frames: (resample(frames, 25 / 6), 6),
    "higher-rate": lambda frames: (resample(frames, 25 / 60), 60),
    "faster": lambda frames: (resample(frames, 1.25), 25),
    "slower": lambda frames: (resample(frames, 0.8), 25),
    "later-start": lambda frames: (frames[17:], 25),
    "captioned": lambda frames: (add_caption(frames), 25),
    "ticker": lambda frames: (add_caption(frames, pixels_per_frame=2), 25),
    "combined": lambda frames: (np.pad(resample(frames[:, 8:-4, -8:6:-1], 25 / 15), [(0, 0), (0, 0), (30, 30)]), 15),
}


@pytest.fixture(scope="module")
def events():
    return [generate_event(seed) for seed in range(EVENT_COUNT)]


@pytest.fixture(scope="module")
def original_clips(events):
    return {f"{seed}": create_clip(frames) for seed, frames in enumerate(events)}


@pytest.mark.parametrize("kind", EDITS)
def test_each_copy_is_paired_with_its_original_and_no_other_event_of_the_camera(kind, events, original_clips):
    copies = {f"{seed}-copy": create_clip(*EDITS[kind](add_noise(frames, seed))) for seed, frames in enumerate(events)}
    assert set(find_pairs(original_clips | copies)) == {(clip_id, f"{clip_id}-copy") for clip_id in original_clips}


def test_small_movers_are_matched_and_told_apart():
    events = [generate_event(seed, disc_count=1, radius=4) for seed in range(10, 16)]
    clips = {f"{index}": create_clip(frames) for index, frames in enumerate(events)}
    copies = {f"{index}-copy": create_clip(frames[:, 3:, :4:-1]) for index, frames in enumerate(events)}
    assert set(find_pairs(clips | copies)) == {(clip_id, f"{clip_id}-copy") for clip_id in clips}


def test_figures_that_cross_one_camera_on_straight_paths_stay_apart():
    (background,) = generate_event(0, 1, disc_count=0)
    rng = np.random.default_rng(0)
    clips = {}
    for index in range(30):
        x, y, speed = rng.uniform(40, 150), int(rng.integers(60, 85)), rng.choice([-1, 1]) * rng.uniform(1, 2.5)
        axes, level = (10, int(rng.integers(30, 45))), int(rng.integers(0, 60))
        centres = [(int(x + speed * frame_index), y) for frame_index in range(25)]
        frames = [cv2.ellipse(background.copy(), centre, axes, 0, 0, 360, level, -1) for centre in centres]
        clips[f"{index}"] = create_clip(np.array(frames))
    assert find_pairs(clips) == {}


def test_a_long_overlap_is_followed_to_both_ends():
    footage = generate_event(1, 420)
    (pair,) = find_pairs({"a": create_clip(footage[:380]), "b": create_clip(footage[70:, :, ::-1])}).values()
    assert (pair.kind, pair.frame_count, pair.start_a, pair.start_b) == ("overlap", 310, 70, 0)


def test_a_pillarboxed_shot_is_found_inside_a_compilation(events, original_clips):
    other_shot = np.pad(generate_scene(50, 20), [(0, 0), (0, 0), (48, 48), (0, 0)], "reflect")[..., 0]
    compilation = np.concatenate([other_shot, np.pad(events[2], [(0, 0), (0, 0), (48, 48)]), other_shot[:, ::-1]])
    (pair,) = find_pairs(original_clips | {"compilation": create_clip(compilation)}).values()
    assert (pair.a, pair.kind, pair.start_b - pair.start_a) == ("2", "overlap", 20)


def test_many_copies_are_connected_by_a_linear_number_of_comparisons(events, monkeypatch):
    seed_counts = []
    verify_seeds = match.verify_seeds
    monkeypatch.setattr(match, "verify_seeds", lambda seeds: seed_counts.append(len(seeds)) or verify_seeds(seeds))
    # Each clip's nearest neighbours are all of its own version, so one search cannot connect the two versions.
    versions = {"a": events[0], "a-cropped": events[0][:, 12:, 16:], "b": events[1]}
    clips = {}
    for name, frames in versions.items():
        clips |= dict.fromkeys((f"{name}/{index}" for index in range(60)), create_clip(frames))
    assert Counter(merge_groups(clips, find_pairs(clips)).values()) == {"a-cropped/0": 120, "b/0": 60}
    assert sum(seed_counts) < 5 * len(clips)


def test_a_large_audit_finds_the_same_pairs_with_any_number_of_workers(events, original_clips, monkeypatch):
    monkeypatch.setattr(match, "_MIN_PARALLEL_CLIPS", 2)
    monkeypatch.setattr(match, "_CANDIDATES_PER_BATCH", 2)
    monkeypatch.setattr(match, "_CLIPS_PER_PARALLEL_CALL", 5)
    monkeypatch.setattr(search, "_MIN_LIST_SIZE", 32)
    copies = {
        f"{clip_id} copy": create_clip(frames[5:, :, ::-1])
        for clip_id, frames in zip(original_clips, events, strict=True)
    }
    pairs = find_pairs(original_clips | copies, worker_count=3)
    assert pairs.keys() == {(clip_id, f"{clip_id} copy") for clip_id in original_clips}
    assert pairs == find_pairs(original_clips | copies, worker_count=1)


def test_a_killed_audit_process_is_a_resource_error():
    with pytest.raises(ResourceError, match="leak audit was killed"):
        parallel.map_in_processes(os._exit, [1], worker_count=2)


def test_an_excerpt_is_small_and_has_the_motion_of_a_mostly_still_clip(events, original_clips):
    frames = np.concatenate([events[3], np.repeat(events[3][-1:], 150, axis=0)])
    excerpt = create_excerpt(create_clip(frames).read_signature())
    assert len(excerpt) <= 2500
    assert find_copies([clip.read_signature for clip in original_clips.values()], [partial(bytes, excerpt)]) == {3}


@pytest.mark.parametrize("size", [(1, 1), (2, 300), (23, 25), FRAME_SIZE])
@pytest.mark.parametrize("fps", [0.1, 25, 240])
def test_tiny_and_short_clips_are_audited(size, fps):
    rng = np.random.default_rng(0)
    clips = {f"{count}": create_clip(rng.integers(0, 256, (count, *size), np.uint8), fps) for count in (1, 2, 3, 4, 5)}
    assert find_pairs(clips) == {}


def test_a_signature_of_another_version_is_refused():
    with pytest.raises(ValueError, match="must start with"):
        Signature(bytes(80))
