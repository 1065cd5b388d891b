"""A `Model` in NumPy alone, which tells red frames from blue ones."""

import numpy as np
from helpers import generate_tinted_frames, write_video

from vidprep.inference import InputSpec, Model, TrainingData


def compute_colour_logits(views):
    """`views` is [N, T, 3, H, W], and the classes are blue and red."""
    return 3 * views.mean((1, 3, 4))[:, [2, 0]]


def create_colour_model(compute_logits=compute_colour_logits, *, views_per_pass=1, fps=None, **spec_fields):
    defaults = {"segments": 2, "size": 24, "sampling": "full", "stride": None, "layout": "TCHW"}
    input_spec = InputSpec(classes=("blue", "red"), mean=(0.5,) * 3, std=(0.25,) * 3, **defaults | spec_fields)
    training_data = TrainingData(
        short_side=48, quality=85, fps=fps, clip_seconds=1, longest_seconds=1, allows_flipped_views=False
    )
    return Model(
        input_spec=input_spec, training_data=training_data, compute_logits=compute_logits, views_per_pass=views_per_pass
    )


def generate_colour_frames(*colour_runs):
    """Each run is a colour and its number of frames."""
    return np.stack([frame for colour, count in colour_runs for frame in generate_tinted_frames(colour, 7, count)])


def write_colour_video(path, *colour_runs, codec="libx264", **options):
    """At 10 fps, with B-frames, and a keyframe every second."""
    if codec == "libx264":
        options["options"] = {"crf": "18", "x264-params": "keyint=10:scenecut=0:b-adapt=0:bframes=2"}
    return write_video(path, list(generate_colour_frames(*colour_runs)), codec, fps=10, **options)
