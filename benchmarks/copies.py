"""The kinds of copy on which the leak audit is measured. Each takes grey frames, their rate and a random generator."""

import io
from fractions import Fraction

import av
import cv2
import numpy as np


def resize_frames(frames, width, height):
    size = 2 * round(width / 2), 2 * round(height / 2)
    return np.stack([cv2.resize(frame, size, interpolation=cv2.INTER_AREA) for frame in frames])


def compress_frames(frames, fps, crf=26):
    """Encode as H.264, and decode again."""
    _, height, width = frames.shape
    file = io.BytesIO()
    with av.open(file, "w", "h264") as container:
        options = {"crf": str(crf), "preset": "veryfast", "threads": "1"}
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        stream.width, stream.height = width, height
        chroma = np.full((height // 2, width), 128, np.uint8)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.vstack([frame, chroma]), "yuv420p")))
        container.mux(stream.encode())
    file.seek(0)
    with av.open(file, "r", "h264") as container:
        return np.stack([frame.to_ndarray()[:height] for frame in container.decode(video=0)])


def adjust_levels(frames, fps, rng):
    levels = (np.arange(256) - 128) * rng.uniform(0.85, 1.15) + 128 + rng.uniform(-15, 15)
    return levels.clip(0, 255).astype(np.uint8)[frames], fps


def mirror(frames, fps, rng):
    return frames[:, :, ::-1], fps


def crop(frames, fps, rng, fraction=None):
    """Remove 5% to 15% of the width and of the height, at a random position."""
    _, height, width = frames.shape
    fraction = fraction or rng.uniform(0.05, 0.15)
    left, top = (round(rng.uniform(0, fraction) * side) for side in (width, height))
    cropped = frames[:, top : top + round((1 - fraction) * height), left : left + round((1 - fraction) * width)]
    return resize_frames(cropped, width, height), fps


def crop_to_corner(frames, fps, rng):
    """Remove 15% of the width from one side, and 15% of the height from one side."""
    _, height, width = frames.shape
    left, top = (round(rng.choice([0, 0.15]) * side) for side in (width, height))
    cropped = frames[:, top : top + round(0.85 * height), left : left + round(0.85 * width)]
    return resize_frames(cropped, width, height), fps


def add_letterbox(frames, fps, rng):
    bar_height = 2 * round(frames.shape[1] * rng.uniform(0.1, 0.4) / 2)
    return np.pad(frames, [(0, 0), (bar_height, bar_height), (0, 0)]), fps


def add_pillarbox(frames, fps, rng):
    bar_width = 2 * round(frames.shape[2] * rng.uniform(0.1, 0.4) / 2)
    return np.pad(frames, [(0, 0), (0, 0), (bar_width, bar_width)]), fps


def rescale(frames, fps, rng):
    _, height, width = frames.shape
    scale = rng.uniform(0.6, 0.9)
    return resize_frames(frames, width * scale * rng.uniform(0.75, 1.33), height * scale), fps


def resample(frames, step):
    return frames[np.arange(0.5, len(frames), step).astype(int)]


def change_frame_rate(frames, fps, rng):
    new_fps = float(rng.choice([rate for rate in (10, 12, 15, 24, 30, 50) if abs(rate - fps) > 0.5]))
    return resample(frames, fps / new_fps), new_fps


def change_speed(frames, fps, rng):
    return resample(frames, rng.choice([0.8, 0.9, 1.1, 1.25])), fps


def trim_start(frames, fps, rng):
    return frames[round(len(frames) * rng.uniform(0.2, 0.5)) :], fps


def add_caption(frames, fps, rng):
    """Add a logo, and a line of text that changes halfway. In half of the copies, the text is on an opaque band."""
    _, height, width = frames.shape
    frames = frames.copy()
    frames[:, height // 20 : height // 6, -width // 5 : -width // 20] = 235
    if rng.random() < 0.5:
        frames[:, round(0.8 * height) :] = rng.integers(0, 256)
    for index, frame in enumerate(frames):
        text = "BREAKING NEWS AT TEN" if index < len(frames) // 2 else "Watch what happens next"
        for colour, thickness in ((0, 3), (255, 1)):
            cv2.putText(frame, text, (width // 12, round(0.94 * height)), 0, width / 450, colour, thickness)
    return frames, fps


def add_ticker(frames, fps, rng):
    """Add a band of text that scrolls by a fifth of the width each second."""
    _, height, width = frames.shape
    frames = frames.copy()
    frames[:, round(0.88 * height) :] = 40
    for index, frame in enumerate(frames):
        origin = -round(index / fps * width / 5), round(0.97 * height)
        cv2.putText(frame, "MARKETS FALL + Storm warning for the coast + " * 9, origin, 0, height / 300, 255, 1)
    return frames, fps


def combine_edits(frames, fps, rng):
    for edit in (mirror, crop, change_frame_rate, add_caption, add_pillarbox):
        frames, fps = edit(frames, fps, rng)
    return frames, fps


EDITS = {
    "Other brightness and contrast": adjust_levels,
    "Mirrored": mirror,
    "Cropped by 5% to 15%": crop,
    "Cropped by 15%, to a corner": crop_to_corner,
    "Letterboxed": add_letterbox,
    "Pillarboxed": add_pillarbox,
    "Rescaled and stretched": rescale,
    "At another frame rate, 10 to 50": change_frame_rate,
    "At 0.8 to 1.25 times the speed": change_speed,
    "Without its first 20% to 50%": trim_start,
    "Captioned, with a logo": add_caption,
    "With a scrolling ticker": add_ticker,
    "Mirrored, cropped, at another rate, captioned and pillarboxed": combine_edits,
}
