"""Each ONNX form of the temporal shift computes what torch's does."""

from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from vidprep.inference.onnx_model import create_session, create_session_options
from vidprep.trainer import Config
from vidprep.trainer.exporting.conversion import convert_network
from vidprep.trainer.exporting.quantization import quantize_model
from vidprep.trainer.exporting.shifts import add_convolution_shift, add_gather_shift, replace_shifts
from vidprep.trainer.exporting.unrolling import unroll_frames
from vidprep.trainer.models.differences import FrameDifferences
from vidprep.trainer.models.shift import shift_channels

SEGMENTS = 3
INPUT_SPEC = Config(model="a:b", segments=SEGMENTS, size=(8, 12), difference_seconds=0.1).create_input_spec(["a", "b"])


class BottleneckNetwork(nn.Module):
    """A ResNet's structure, with a projection shortcut, a block without a shift, and a distance beyond the clip."""

    distances = (1, 2, 4, 0)

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 20, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.shortcuts = nn.ModuleList([nn.Conv2d(20, 128, 1), nn.Identity(), nn.Identity(), nn.Identity()])
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Conv2d(channels, 16, 1), nn.ReLU(), nn.Conv2d(16, 128, 1))
            for channels in (20, 128, 128, 128)
        )

    def forward(self, video):
        features = self.stem(video.flatten(0, 1))
        for shortcut, branch, distance in zip(self.shortcuts, self.branches, self.distances, strict=True):
            shifted = shift_channels(features, SEGMENTS, distance) if distance else features
            features = (branch(shifted) + shortcut(features)).relu()
        return features


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    network = BottleneckNetwork().eval().requires_grad_(False)
    network.register_forward_pre_hook(FrameDifferences(2))
    return network


@pytest.fixture(scope="module")
def traced_graph(network):
    return convert_network(network, INPUT_SPEC)


def run_graph(graph, views):
    """Return the output, and the number of nodes of each type that remain after ONNX Runtime's optimizations."""
    onnx.checker.check_model(graph)
    options = create_session_options()
    options.optimized_model_filepath = "optimized.onnx"
    (output,) = create_session(graph.SerializeToString(), options).run(None, {"video": views.numpy()})
    return output, Counter(node.op_type for node in onnx.load("optimized.onnx").graph.node)


@pytest.mark.parametrize("add_shift", [add_gather_shift, add_convolution_shift])
def test_a_replaced_shift_gives_torchs_features(network, traced_graph, add_shift):
    views = torch.randn(3, *INPUT_SPEC.view_shape)
    output, _ = run_graph(replace_shifts(traced_graph, add_shift), views)
    np.testing.assert_allclose(output, network(views), atol=1e-5)


def test_unrolled_frames_give_torchs_features_with_every_add_fused(network, traced_graph):
    views = torch.randn(3, *INPUT_SPEC.view_shape)
    output, node_counts = run_graph(unroll_frames(traced_graph), views)
    np.testing.assert_allclose(output, network(views), atol=1e-5)
    assert node_counts["Pad"] == 0
    if node_counts["ReorderOutput"]:  # Only x86 has the blocked layout, in which the fusion applies.
        assert node_counts["Add"] == 0


def test_int8_keeps_small_differences_and_stays_in_int8_across_shifts(network, traced_graph):
    scene = 2 * torch.randn(4, 1, *INPUT_SPEC.view_shape[1:])
    views = scene + 0.02 * torch.randn(4, *INPUT_SPEC.view_shape)
    graph = quantize_model(replace_shifts(traced_graph, add_convolution_shift), views.numpy())
    output, node_counts = run_graph(graph, views)
    expected = network(views).numpy()
    motion_effect = expected - network(scene.expand_as(views)).numpy()
    assert np.abs(output - expected).mean() < 0.5 * np.abs(motion_effect).mean()
    assert node_counts["QuantizeLinear"] == node_counts["DequantizeLinear"] == 1
    assert node_counts["Transpose"] <= 2
