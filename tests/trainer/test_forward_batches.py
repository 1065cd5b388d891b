"""Regrouping clips' views into forward passes of one size."""

from types import SimpleNamespace

import pytest
import torch

from vidprep.trainer import forward_batches
from vidprep.trainer.forward_batches import compute_probabilities, count_views_per_pass

CPU = torch.device("cpu")


@pytest.mark.parametrize(("views_per_pass", "expected_pass_count"), [(1, 13), (4, 4), (13, 1), (64, 1)])
def test_passes_span_clips_and_only_the_last_is_padded(views_per_pass, expected_pass_count, monkeypatch):
    monkeypatch.setattr(forward_batches, "count_views_per_pass", lambda view_bytes, device: views_per_pass)
    clips = {name: torch.randn(view_count, 3) for name, view_count in zip("abcd", (1, 9, 2, 1), strict=True)}
    model = torch.nn.Identity()
    shapes = []
    model.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    results = list(compute_probabilities(model, clips.items(), CPU))
    assert shapes == [(views_per_pass, 3)] * expected_pass_count
    assert [name for name, _ in results] == list(clips)
    for name, probabilities in results:
        assert probabilities.tolist() == clips[name].double().mean(0).softmax(0).tolist()


@pytest.mark.parametrize(
    ("gibibytes", "size", "expected_count"), [(4, 224, 3), (16, 224, 13), (80, 224, 27), (80, 32, 64), (4, 1000, 1)]
)
def test_a_pass_is_sized_by_the_gpus_memory(gibibytes, size, expected_count, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gibibytes * 2**30))
    assert count_views_per_pass(8 * 3 * size * size * 4, torch.device("cuda")) == expected_count


def test_tf32_and_autocast_are_off_only_during_a_pass():
    def get_flags():
        return torch.backends.cudnn.conv.fp32_precision, torch.is_autocast_enabled("cpu"), torch.is_grad_enabled()

    model = torch.nn.Identity()
    flags_in_pass = []
    model.register_forward_pre_hook(lambda *_: flags_in_pass.append(get_flags()))
    with torch.autocast("cpu"):
        for _ in compute_probabilities(model, [("a", torch.zeros(1, 2))], CPU):
            assert get_flags() == ("tf32", True, True)
    assert flags_in_pass == [("ieee", False, False)]
