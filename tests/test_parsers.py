"""A parser either accepts its input or rejects it with an error meant for users. It raises no other exception."""

import random

import pytest
from parsers import TARGETS, run_target

# Inputs with which fuzzing found a bug.
REGRESSION_INPUTS = [
    pytest.param("crime", b"Fighting003_x264.mp4 Fighting 1 " + b"9" * 5000 + b" -1 -1", id="oversized_frame_number")
]


def mutate_sample(sample, rng):
    """Replace up to 2 bytes of `sample`, at a random offset, with a random or boundary-case string."""
    offset = rng.randrange(len(sample))
    replacements = [b"", rng.randbytes(1), b"9" * 5000, b'"', b"\r", "²".encode(), sample[: rng.randrange(40)]]
    replacement = rng.choice(replacements)
    removed_length = rng.randrange(3)
    return sample[:offset] + replacement + sample[offset + removed_length :]


@pytest.mark.parametrize("target_name", TARGETS)
def test_sample_parses_and_its_mutations_raise_only_user_errors(target_name, seed):
    target = TARGETS[target_name]
    target.parse(target.sample)
    rng = random.Random(seed)
    for _ in range(100):
        run_target(target_name, mutate_sample(target.sample, rng))


@pytest.mark.parametrize(("target_name", "data"), REGRESSION_INPUTS)
def test_regression_input_raises_only_user_errors(target_name, data):
    run_target(target_name, data)
