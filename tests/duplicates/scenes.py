"""Generated footage for the leak audit."""

import cv2
import numpy as np
from helpers import generate_texture

FRAME_SIZE = (192, 144)


def generate_scene(seed, frame_count=40, background_seed=None, disc_count=4, radius=14):
    """Return frames of discs that move randomly over a static background."""
    rng = np.random.default_rng(seed)
    background = generate_texture(seed if background_seed is None else background_seed, FRAME_SIZE)
    positions = rng.uniform(20, 130, (disc_count, 2))
    colours = rng.integers(0, 256, (disc_count, 3)).tolist()
    velocities = rng.normal(0, 2, (disc_count, 2))
    images = []
    for _ in range(frame_count):
        velocities = 0.9 * velocities + rng.normal(0, 1, velocities.shape)
        positions = (positions + velocities) % FRAME_SIZE
        images.append(background.copy())
        for position, colour in zip(positions.astype(int).tolist(), colours, strict=True):
            cv2.circle(images[-1], position, radius, colour, -1)
    return images
