"""`InputSpec`."""

import sys
from dataclasses import replace

import pytest
import torch
from helpers import run_program

import vidprep
from vidprep.trainer import Config, load_checkpoint
from vidprep.trainer.distributed import DistributedContext
from vidprep.trainer.loading import create_evaluation_loader, create_training_loader


def test_importing_the_package_imports_no_large_library():
    script = "import sys, vidprep.inference; print(sorted({'torch', 'pydantic', 'numpy'} & set(sys.modules)))"
    assert run_program(sys.executable, "-c", script).strip() == "[]"


def test_a_checkpoint_provides_its_input_spec(trained_run_directory):
    input_spec = load_checkpoint(trained_run_directory).input_spec
    assert (input_spec.classes, input_spec.view_shape) == (("blue", "red"), (3, 3, 24, 24))


@pytest.mark.parametrize(("layout", "expected_shape"), [("TCHW", (2, 3, 16, 16)), ("CTHW", (3, 2, 16, 16))])
def test_training_and_evaluation_loaders_follow_the_input_spec(layout, expected_shape, colour_dataset_directory):
    dataset = vidprep.open_dataset(colour_dataset_directory)
    device = torch.device("cpu")
    config = Config(precision="float32")
    input_spec = replace(config.create_input_spec(dataset.classes), segments=2, size=16, layout=layout, mean=(1, 1, 1))
    assert input_spec.view_shape == expected_shape
    for loader in (
        create_training_loader(dataset, input_spec, config, DistributedContext(device)),
        create_evaluation_loader(dataset, "test", input_spec, config, device),
    ):
        video = next(iter(loader))["video"]
        assert video.shape[1:] == expected_shape
        assert video.max() <= 0
