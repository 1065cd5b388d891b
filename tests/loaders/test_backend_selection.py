"""Which backend a loader chooses, and the reason that it reports."""

import sys

import pytest
import torch

from vidprep import VidprepError
from vidprep.loaders import ClipLoader, selection
from vidprep.loaders.dali_graph import DaliSettings, define_pipeline
from vidprep.loaders.options import ClipOptions


@pytest.fixture
def reported_gpu(monkeypatch):
    """torch reports a GPU, whether or not there is one."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for cached_function in (selection._find_dali_error, selection._warn_once):
        cached_function.cache_clear()
    yield
    selection._find_dali_error.cache_clear()


def test_the_cpu_backend_reports_why_it_was_chosen(dataset_directory, monkeypatch):
    assert ClipLoader(dataset_directory, "train", 4, backend="cpu").backend_reason == "backend=cpu was given"
    assert ClipLoader(dataset_directory, "train", 4, device="cpu").backend_reason == "the device is cpu"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert ClipLoader(dataset_directory, "train", 4).backend_reason == "torch finds no CUDA device"


@pytest.mark.parametrize(("cuda_version", "advice"), [("12.8", "'dali' extra"), ("13.0", "'dali-cuda130' extra")])
def test_a_gpu_without_dali_gets_one_warning_with_the_matching_extra(
    cuda_version, advice, dataset_directory, reported_gpu, monkeypatch, caplog
):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    loaders = [ClipLoader(dataset_directory, "train", 4) for _ in range(2)]
    assert [loader.backend for loader in loaders] == ["cpu", "cpu"]
    (message,) = caplog.messages
    assert "DALI is not installed" in message
    assert advice in message
    with pytest.raises(VidprepError, match=advice):
        ClipLoader(dataset_directory, "train", 4, backend="dali")


def test_a_dali_that_cannot_start_reports_the_cause(reported_gpu):
    """The real DALI fails here, as it does on a driver that is too old, since there is no such GPU."""
    pytest.importorskip("nvidia.dali")
    absent_gpu = torch.device("cuda:99")
    choice = selection.choose_backend("auto", absent_gpu, is_device_requested=True)
    assert choice.name == "cpu"
    assert choice.reason.startswith("DALI cannot start on cuda:99 (")
    assert any(word in choice.reason.partition("For CUDA")[0] for word in ("CUDA", "libcuda", "device"))
    with pytest.raises(VidprepError, match=r"cannot start.*dali-cuda130.*backend='cpu'"):
        selection.choose_backend("dali", absent_gpu, is_device_requested=True)


@pytest.mark.parametrize("can_antialias", [True, False])
@pytest.mark.parametrize("is_jpeg", [True, False])
@pytest.mark.parametrize("options", [{"views": "3crop"}, {"num_views": 2}], ids=["evaluation", "training"])
def test_the_gpu_graph_has_valid_operators_and_arguments(options, is_jpeg, can_antialias):
    """Serialising needs no GPU, as long as the device has no index."""
    pytest.importorskip("nvidia.dali")
    graph = define_pipeline(
        ClipOptions(**options), DaliSettings(), torch.device("cuda"), 2, is_jpeg, can_antialias
    ).serialize()
    assert (b"hw_decoder_load" in graph) == is_jpeg
