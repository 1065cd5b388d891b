"""The Python functions behind `train`, `eval`, `predict` and `compare`."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny_models
import torch
from helpers import TINY_MODEL_ARGUMENTS, run_cli, run_torchrun

import vidprep
from vidprep.errors import DecodeError, ResourceError, UsageError
from vidprep.trainer import Config, compare_runs, evaluate_checkpoint, load_checkpoint, predict_videos, train_model

MODEL = "tiny_models:tiny"
# The settings of the `trained_run_directory` fixture.
SETTINGS = dict(model=MODEL, size=24, segments=3, epochs=3, lr=0.05, warmup_steps=2, precision="float32", device="cpu")
SETTINGS |= dict(optimiser="sgd", weight_decay=5e-4)
# It has no `__main__` guard, deliberately.
DISTRIBUTED_SCRIPT = f"""
import json, os, sys
from pathlib import Path

import torch.distributed as dist

from vidprep.trainer import evaluate_checkpoint, predict_videos, train_model

data, video = sys.argv[1:]
settings = {SETTINGS!r} | {{"epochs": 1}}
outputs = [train_model("quick", data, output_directory="first", **settings)]
outputs.append(evaluate_checkpoint("first", data, model={MODEL!r}, device="cpu"))
family = train_model("quick", data, output_directory="family", protocol="split", **settings)
assert family["metrics"]["clips"] == 40 and family == json.loads(Path("family/results.json").read_text())
assert not dist.is_initialized()

dist.init_process_group("gloo")
outputs.append(train_model("quick", data, output_directory="second", **settings))
if dist.get_rank() == 0:
    predict_videos("second", video, model={MODEL!r}, device="cpu")
dist.barrier()
dist.destroy_process_group()
Path(f"rank{{os.environ['RANK']}}.json").write_text(json.dumps(outputs))
"""


@pytest.fixture
def red_video(colour_dataset_directory):
    return colour_dataset_directory.parent / "source/red/1.avi"


@pytest.fixture
def check_no_output(capfd, monkeypatch):
    """stderr is reported as a terminal, so that an enabled progress bar would be drawn."""

    def call_and_check(function, *arguments, **options):
        capfd.readouterr()
        monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
        result = function(*arguments, **options)
        assert capfd.readouterr() == ("", "")
        return result

    return call_and_check


def assert_same_weights(run, other_run):
    weights, other_weights = (load_checkpoint(Path(path, "last.pt")).state_dict for path in (run, other_run))
    torch.testing.assert_close(weights, other_weights, atol=0, rtol=0)


def test_train_model_matches_the_command_and_returns_the_results_file(
    colour_dataset_directory, trained_run_directory, check_no_output
):
    results = check_no_output(train_model, "quick", vidprep.open_dataset(colour_dataset_directory), **SETTINGS)
    assert results == json.loads(Path("runs/quick-default/results.json").read_text())
    assert results["protocol_family"] is None
    assert_same_weights("runs/quick-default", trained_run_directory)
    assert train_model("quick", colour_dataset_directory, **SETTINGS) == results


def test_train_model_accepts_a_yaml_path_and_runs_outside_the_main_thread(
    colour_dataset_directory, trained_run_directory
):
    with ThreadPoolExecutor(1) as executor:
        executor.submit(
            train_model, trained_run_directory / "config.yaml", str(colour_dataset_directory), output_directory="run"
        ).result()
    assert_same_weights("run", trained_run_directory)


def test_train_model_accepts_a_config_and_prints_progress_on_request(colour_dataset_directory, capsys):
    results = train_model(Config(**SETTINGS), colour_dataset_directory, progress=True, epochs=1, protocol="split2")
    assert (results["epoch"], results["protocol_family"]) == (1, "split")
    assert Path("runs/tiny-split2/results.json").exists()
    assert "Epoch 1/1: train loss" in capsys.readouterr().out


def test_train_model_restores_signal_handlers_after_an_interrupt_and_after_finishing(
    colour_dataset_directory, monkeypatch
):
    def get_handlers():
        return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)

    def raise_sigterm(network, logits):
        signal.raise_signal(signal.SIGTERM)
        return logits

    original_handlers = get_handlers()
    config = Config(**SETTINGS | {"epochs": 1})
    monkeypatch.setattr(tiny_models, "training_hook", raise_sigterm)
    with pytest.raises(KeyboardInterrupt):
        train_model(config, colour_dataset_directory, output_directory="run")
    assert get_handlers() == original_handlers
    progress = load_checkpoint("run").resume["progress"]
    assert list(progress) == ["step", "clips", "loss", "right", "seconds", "waited", "history"]
    assert progress["step"] == 1

    monkeypatch.setattr(tiny_models, "training_hook", None)
    train_model(config, colour_dataset_directory, output_directory="run")
    assert get_handlers() == original_handlers


def test_ranks_can_call_repeatedly_with_and_without_their_own_process_group(colour_dataset_directory, red_video):
    Path("script.py").write_text(DISTRIBUTED_SCRIPT)
    assert "Epoch" not in run_torchrun(2, "script.py", colour_dataset_directory, red_video)
    assert Path("rank0.json").read_text() == Path("rank1.json").read_text()
    first_results, evaluation, second_results = json.loads(Path("rank0.json").read_text())
    assert first_results["metrics"] == second_results["metrics"]
    assert evaluation["top1"] == first_results["metrics"]["top1"]
    assert_same_weights("first", "second")


def test_evaluate_checkpoint_matches_the_command(trained_run_directory, colour_dataset_directory, check_no_output):
    results = check_no_output(
        evaluate_checkpoint,
        str(trained_run_directory),
        colour_dataset_directory,
        model=MODEL,
        output_directory="scores",
    )
    assert results == json.loads(Path("scores/metrics.json").read_text())
    output = run_cli(
        "eval",
        trained_run_directory,
        "--data",
        colour_dataset_directory,
        "--out",
        "scores",
        "--json",
        *TINY_MODEL_ARGUMENTS,
    )
    assert results == json.loads(output)


def test_predict_videos_matches_the_command(trained_run_directory, red_video, check_no_output):
    expected = json.loads(run_cli("predict", trained_run_directory, red_video, "--json", *TINY_MODEL_ARGUMENTS))
    assert check_no_output(predict_videos, trained_run_directory, [red_video], model=MODEL) == expected
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(predict_videos, trained_run_directory, str(red_video), model=MODEL).result() == expected


def test_predict_videos_reports_readable_videos_before_it_raises(trained_run_directory, red_video):
    predictions = []
    with pytest.raises(DecodeError, match=r"absent\.mp4"):
        predict_videos(trained_run_directory, ["absent.mp4", red_video], model=MODEL, on_prediction=predictions.append)
    assert [prediction["events"][0]["class"] for prediction in predictions] == ["red"]


def test_compare_runs_matches_the_command(trained_run_directory, check_no_output):
    expected = json.loads(run_cli("compare", trained_run_directory, "--json"))
    assert (
        check_no_output(compare_runs, [trained_run_directory]) == compare_runs(str(trained_run_directory)) == expected
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 1.5}, "threshold is 1.5"),
        ({"window_seconds": 0}, "window_seconds is 0"),
        ({"hop_seconds": "1"}, "hop_seconds is '1'"),
        ({"views": "sideways"}, "views is 'sideways'"),
        ({"positive": "green"}, "one of: blue, red"),
        ({"device": "gpu"}, "device is 'gpu'"),
    ],
)
def test_predict_videos_rejects_invalid_options(options, message, trained_run_directory, red_video):
    with pytest.raises(UsageError, match=message):
        predict_videos(trained_run_directory, red_video, model=MODEL, **options)


def test_invalid_arguments_raise_vidprep_errors(trained_run_directory, colour_dataset_directory):
    with pytest.raises(UsageError, match="Did you mean epochs"):
        train_model("quick", colour_dataset_directory, epoch=1)
    with pytest.raises(UsageError, match="or a Config"):
        train_model({"epochs": 1}, colour_dataset_directory)
    with pytest.raises(ResourceError, match="cuda:99"):
        train_model("quick", colour_dataset_directory, **SETTINGS | {"device": "cuda:99"})
    with pytest.raises(UsageError, match="backend is 'gpu'"):
        evaluate_checkpoint(trained_run_directory, colour_dataset_directory, model=MODEL, backend="gpu")
    Path("file").touch()
    with pytest.raises(UsageError, match="file/scores"):
        evaluate_checkpoint(
            trained_run_directory, colour_dataset_directory, model=MODEL, output_directory="file/scores"
        )
    with pytest.raises(UsageError, match="videos is empty"):
        predict_videos(trained_run_directory, [])
    with pytest.raises(UsageError, match="run_directories is empty"):
        compare_runs([])
