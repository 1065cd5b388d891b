"""`vidprep export --format onnx`, and prediction with the exported file."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import tiny_models
import torch
from helpers import TINY_MODEL_ARGUMENTS, generate_tinted_frames, run_cli, run_program, write_video

from vidprep import open_dataset
from vidprep.cli.training_output import format_int8_comparison
from vidprep.errors import CorruptDataError, UsageError
from vidprep.inference import Predictor, load_model, onnx_file, onnx_model
from vidprep.trainer import evaluate_checkpoint, export_model, load_checkpoint
from vidprep.trainer.exporting import int8_data
from vidprep.trainer.exporting.verification import verify_export
from vidprep.trainer.models import create_model_from_config

TINY_FACTORY = "tiny_models:tiny"


@pytest.fixture(scope="module")
def onnx_path(trained_run_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "models" / "model.onnx"
    output = run_cli("export", trained_run_directory, "--format", "onnx", "--out", path, *TINY_MODEL_ARGUMENTS)
    assert f"Wrote {path}" in output
    return path


def save_checkpoint(run_directory, path, **settings):
    """Save a checkpoint like the run's, but with other settings and random weights. Return its network."""
    torch.manual_seed(0)
    checkpoint = load_checkpoint(run_directory)
    checkpoint.config = replace(checkpoint.config, **settings)
    network = create_model_from_config(checkpoint.config, len(checkpoint.classes), pretrained=False).eval()
    checkpoint.state_dict = network.state_dict()
    checkpoint.save(Path(path))
    return network


def test_the_file_is_self_contained_and_has_the_checkpoints_metadata(onnx_path, trained_run_directory):
    assert list(onnx_path.parent.iterdir()) == [onnx_path]
    onnx.checker.check_model(onnx_path)
    assert b"tiny_models.py" not in onnx_path.read_bytes()
    model = load_model(onnx_path)
    expected_model = load_model(trained_run_directory, factory=TINY_FACTORY)
    assert replace(model, compute_logits=None) == replace(expected_model, compute_logits=None, views_per_pass=1)


def test_predict_gives_the_checkpoints_scores_without_importing_torch(onnx_path, trained_run_directory):
    write_video("red.avi", generate_tinted_frames("red", seed=99, frames=30), fps=10)
    script = (
        "import sys; from vidprep.cli import main; assert main(sys.argv[1:]) == 0; assert 'torch' not in sys.modules"
    )
    (prediction,) = json.loads(run_program(sys.executable, "-c", script, "predict", onnx_path, "red.avi", "--json"))
    expected_windows = list(Predictor(trained_run_directory, model=TINY_FACTORY).predict_windows("red.avi"))
    assert len(expected_windows) > 1
    for window, expected_window in zip(prediction["windows"], expected_windows, strict=True):
        assert window["scores"] == pytest.approx(list(expected_window.probabilities.values()), abs=1e-4)


def test_a_shifted_network_on_differences_of_wide_frames_is_exported(trained_run_directory):
    settings = {"model": "tsm", "backbone": "resnet18", "shift": "1204", "size": (24, 40), "difference_seconds": 0.1}
    network = save_checkpoint(trained_run_directory, "shifted.pt", stack_differences=True, **settings)
    model = load_model(export_model("shifted.pt").path)
    assert model.input_spec == load_checkpoint("shifted.pt").input_spec
    views = torch.randn(5, *model.input_spec.view_shape)
    with torch.no_grad():
        np.testing.assert_allclose(model.compute_logits(views.numpy()), network(views), atol=1e-6, rtol=1e-4)

    # This network's probabilities are all near 0.5, and the check must still detect a wrong shift.
    network.shift_distances[0] = 2
    with pytest.raises(UsageError, match="differs from torch"):
        verify_export(network, model)


def test_a_failed_comparison_leaves_the_previous_file(trained_run_directory, monkeypatch):
    forward = tiny_models.TinyNetwork.forward

    def forward_with_export_error(network, video):
        return forward(network, video) * (0.5 if torch.onnx.is_in_onnx_export() else 1)

    monkeypatch.setattr(tiny_models.TinyNetwork, "forward", forward_with_export_error)
    Path("model.onnx").write_bytes(b"previous")
    with pytest.raises(UsageError, match="differs from torch, so no file was written"):
        export_model(trained_run_directory, output_path="model.onnx", model=TINY_FACTORY)
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"model.onnx": b"previous"}


def test_a_network_that_cannot_be_converted_is_refused(trained_run_directory, monkeypatch):
    monkeypatch.setattr(tiny_models.TinyNetwork, "forward", lambda _, video: video if video.sum() > 0 else -video)
    with pytest.raises(UsageError, match="cannot convert this network"):
        export_model(trained_run_directory, output_path="model.onnx", model=TINY_FACTORY)
    assert not list(Path().iterdir())


def test_int8_calibrates_on_training_clips_and_reports_what_eval_does(
    trained_run_directory, colour_dataset_directory, monkeypatch
):
    monkeypatch.setattr(int8_data, "_MAX_CALIBRATION_CLIPS", 6)
    dataset = open_dataset(colour_dataset_directory)
    checkpoint = load_checkpoint(trained_run_directory)
    test_clip = dataset.clips("test")[0]
    checkpoint.selected_on = [["folder", test_clip.id, test_clip.content]]
    checkpoint.config = replace(checkpoint.config, views="accurate")
    checkpoint.save(Path("selected.pt"))

    result = export_model("selected.pt", int8=True, data=dataset, model=TINY_FACTORY)
    comparison = result.int8
    training_labels = {clip.id: clip.label for clip in dataset.clips("train")}
    assert sorted(training_labels[clip_id] for clip_id in comparison.calibration_clip_ids) == [0, 0, 0, 1, 1, 1]
    expected = evaluate_checkpoint("selected.pt", dataset, views="3crop", model=TINY_FACTORY, device="cpu")
    assert (comparison.split, comparison.views) == ("test", "3crop")
    assert comparison.float32.items() <= expected.items()
    assert comparison.int8["top1"] == expected["top1"] == 1
    assert "\n".join(format_int8_comparison(comparison)).count("on which the epoch was chosen") == 2

    assert result.path == Path("model-int8.onnx")
    constants = map(onnx.numpy_helper.to_array, onnx.load(result.path).graph.initializer)
    largest_weights = [np.abs(array).max() for array in constants if array.dtype == np.int8 and array.ndim == 4]
    assert largest_weights == [64, 64]  # Larger ones would saturate on CPUs without VNNI.
    frames = np.stack(list(generate_tinted_frames("red", seed=99, frames=10)))
    expected_probabilities = Predictor("selected.pt", model=TINY_FACTORY).predict_clip(frames)
    assert Predictor(result.path).predict_clip(frames) == pytest.approx(expected_probabilities, abs=0.03)


def test_int8_refuses_another_dataset_and_a_test_split_that_was_trained_on(
    trained_run_directory, colour_dataset_directory, dataset_directory
):
    options = ["--format", "onnx", "--out", "model.onnx", "--int8", *TINY_MODEL_ARGUMENTS, "--data"]
    assert "has none of them" in run_cli(
        "export", trained_run_directory, *options, dataset_directory, expected_status=1
    )
    checkpoint = load_checkpoint(trained_run_directory)
    test_clip = open_dataset(colour_dataset_directory).clips("test")[0]
    checkpoint.trained_on.append(["folder", test_clip.id, test_clip.content])
    checkpoint.save(Path("leaked.pt"))
    assert "has trained on 1 of" in run_cli(
        "export", "leaked.pt", *options, colour_dataset_directory, expected_status=1
    )
    assert not Path("model.onnx").exists()


def test_invalid_options_are_refused_by_name(trained_run_directory, colour_dataset_directory):
    run = trained_run_directory
    for arguments, expected_message in [
        ([run], "Export it with --format onnx"),
        ([colour_dataset_directory, *TINY_MODEL_ARGUMENTS], "--model is for --format onnx"),
        ([colour_dataset_directory, "--format", "onnx"], "is a dataset"),
        ([run, "--format", "onnx", "--protocol", "split1"], "--protocol is for --format frames"),
        ([colour_dataset_directory, "--int8"], "--int8 is for --format onnx"),
        ([run, "--format", "onnx", "--int8"], "Name the model's dataset with --data"),
        ([run, "--format", "onnx", "--data", colour_dataset_directory], "Add --int8"),
        ([run, "--format", "onnx", "--out", run / "last.pt"], "ends in .onnx"),
        ([run, "--format", "onnx", "--out", "model.onnx"], "name it yourself with --model"),
    ]:
        assert expected_message in run_cli("export", *arguments, expected_status=1)
    assert not list(Path().iterdir())


def test_options_that_an_onnx_file_cannot_take_are_refused(onnx_path):
    frames = np.stack(list(generate_tinted_frames("red", seed=0, frames=10)))
    with pytest.raises(UsageError, match="accurate and dense"):
        Predictor(onnx_path, views="accurate").predict_clip(frames)
    with pytest.raises(UsageError, match="device is 'cuda'"):
        Predictor(onnx_path, device="cuda")
    with pytest.raises(UsageError, match="Omit --model"):
        Predictor(onnx_path, model=TINY_FACTORY)


def test_a_damaged_file_is_refused(onnx_path):
    content = onnx_path.read_bytes()
    middle = len(content) // 2
    with_flipped_bit = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
    for damaged_content in (b"", content[:middle], content[:-1], with_flipped_bit, bytes(64) + content[64:]):
        Path("damaged.onnx").write_bytes(damaged_content)
        with pytest.raises(CorruptDataError, match=r"damaged\.onnx is damaged"):
            Predictor("damaged.onnx")


def test_a_file_of_another_program_or_a_later_version_is_refused(onnx_path, monkeypatch):
    model = onnx.load(onnx_path)
    model.producer_name = "pytorch"
    model.ClearField("metadata_props")
    onnx.save(model, "other.onnx")
    with pytest.raises(UsageError, match="not written by vidprep"):
        Predictor("other.onnx")
    monkeypatch.setattr(onnx_file, "FORMAT_VERSION", 0)
    with pytest.raises(UsageError, match="upgrade vidprep"):
        Predictor(shutil.copy(onnx_path, "LATER.ONNX"))


def test_a_missing_extra_is_named(onnx_path, trained_run_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UsageError, match="pip install onnxruntime"):
        Predictor(onnx_path)
    with pytest.raises(UsageError, match="'onnx' extra"):
        export_model(trained_run_directory)


def test_the_thread_count_respects_the_cpu_quota_and_omp_num_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert onnx_model.count_threads() == 1
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # joblib treats it like a container's quota.
    assert onnx_model.count_threads() == 1
