"""The properties of a training step that a GPU requires and that can be tested on a CPU."""

import pytest
import torch
from gpu_check.trainer_cases import SMALL_SETTINGS, create_small_model, generate_batch
from torch.overrides import TorchFunctionMode

from vidprep.trainer.config import Config
from vidprep.trainer.distributed import DistributedContext
from vidprep.trainer.step import Stepper

CPU = torch.device("cpu")
HOST_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__"}


class FunctionRecorder(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.add(function.__name__)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["ptsm", "tpenet"])
def test_a_step_reads_no_tensor_on_the_host(name):
    stepper = Stepper(
        create_small_model(name), Config(**SMALL_SETTINGS, precision="float32", accumulate=2), DistributedContext(CPU)
    )
    batch = generate_batch(0, CPU)
    with FunctionRecorder() as recorder:
        totals = stepper.run_step(*batch, 0.01)
        assert not recorder.names & HOST_READS
        assert totals[0] > 0
    assert {"conv2d", "__bool__"} <= recorder.names


@pytest.mark.parametrize("name", ["ptsm", "tpenet"])
def test_torch_compile_traces_a_model_as_one_graph(name):
    model = create_small_model(name, dropout=0)
    video, _ = generate_batch(0, CPU)
    compiled_model = torch.compile(model, backend="eager", fullgraph=True)
    gradients = [torch.autograd.grad(run(video).sum(), model.backbone.conv1.weight) for run in (compiled_model, model)]
    torch.testing.assert_close(*gradients)
