"""`vidprep train`."""

import csv
import errno
import itertools
import json
import shutil
import signal
from pathlib import Path

import pytest
import tiny_models
import torch
from helpers import (
    TINY_MODEL_ARGUMENTS,
    TINY_RUN_ARGUMENTS,
    build_folder_dataset,
    generate_tinted_frames,
    hash_files,
    run_cli,
    run_torchrun,
    train_tiny_model,
    write_video,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer.record_writer import RecordWriter

from vidprep.trainer import load_checkpoint, step_queue
from vidprep.trainer.config import Config
from vidprep.trainer.optimiser import create_optimiser, load_optimiser_state
from vidprep.trainer.run_directory import open_run_directory
from vidprep.trainer.step_queue import StepQueue

STEPS_PER_EPOCH = 4


@pytest.fixture
def set_step_hook(monkeypatch):
    """Returns a function that makes `hook(network, logits)` run in training step `step_number`, counted from now."""

    def set_hook(step_number, hook):
        counter = itertools.count(1)

        def call_at_step(network, logits):
            return hook(network, logits) if next(counter) == step_number else logits

        monkeypatch.setattr(tiny_models, "training_hook", call_at_step)

    return set_hook


def create_signal_hook(signal_number=signal.SIGINT):
    def raise_signal(network, logits):
        signal.raise_signal(signal_number)
        return logits

    return raise_signal


def load_last_weights(run):
    return load_checkpoint(Path(run, "last.pt")).state_dict


def assert_same_weights(run, other_run, tolerance=0):
    torch.testing.assert_close(load_last_weights(run), load_last_weights(other_run), atol=tolerance, rtol=0)


def read_results_json(run="run"):
    return json.loads(Path(run, "results.json").read_text())


def read_scalars(run, tag):
    """File by file, since TensorBoard cannot order files that were made within one second."""
    files = [EventAccumulator(str(file)).Reload() for file in Path(run, "tensorboard").iterdir()]
    return sorted(
        (event.step, event.value) for file in files if tag in file.Tags()["scalars"] for event in file.Scalars(tag)
    )


def test_a_run_learns_and_writes_its_files(trained_run_directory):
    assert {"config.yaml", "data.json", "metrics.csv", "curves.png", "last.pt", "best.pt", "test/scores.csv"} < set(
        hash_files(trained_run_directory)
    )
    rows = list(csv.DictReader((trained_run_directory / "metrics.csv").read_text().splitlines()))
    assert [row["epoch"] for row in rows] == ["1", "2", "3"]
    assert [value for _, value in read_scalars(trained_run_directory, "epoch/val_top1")] == [
        float(row["val_top1"]) for row in rows
    ]
    results = read_results_json(trained_run_directory)
    assert (results["headline"], results["split"], results["metrics"]["top1"]) == ("best", "test", 1)
    assert results["epoch"] == load_checkpoint(trained_run_directory).epoch


def test_a_protocol_with_one_held_out_split_reports_the_last_epoch_in_the_default_directory(colour_dataset_directory):
    output = run_cli("train", *TINY_RUN_ARGUMENTS, "--data", colour_dataset_directory, "protocol=split2")
    assert "The last epoch, on test" in output
    assert "chosen on the test set" in output
    assert read_results_json("runs/quick-split2")["epoch"] == load_checkpoint("runs/quick-split2").epoch == 3
    assert read_results_json("runs/quick-split2")["protocol_family"] == "split"
    assert "Next: vidprep predict runs/quick-split2 VIDEO" in output


def test_scoring_the_test_split_can_be_deferred_and_happens_once(colour_dataset_directory):
    assert "test is not scored yet" in train_tiny_model(colour_dataset_directory, "test=false")
    assert not Path("run/test").exists()
    assert "the best on val, on test" in train_tiny_model(colour_dataset_directory)
    Path("run/test/scores.csv").unlink()
    assert "the best on val, on test" in train_tiny_model(colour_dataset_directory)
    assert not Path("run/test/scores.csv").exists()


@pytest.mark.parametrize("stop_steps", [[2], [STEPS_PER_EPOCH], [STEPS_PER_EPOCH + 1, 1, 5]])
def test_an_interrupted_run_resumes_to_identical_weights(
    stop_steps, colour_dataset_directory, trained_run_directory, set_step_hook
):
    for step, signal_number in zip(stop_steps, itertools.cycle([signal.SIGINT, signal.SIGTERM])):
        set_step_hook(step, create_signal_hook(signal_number))
        assert "same command" in train_tiny_model(colour_dataset_directory, expected_status=130)
    assert f"from step {sum(stop_steps)} of" in train_tiny_model(colour_dataset_directory, "workers=1")
    assert_same_weights("run", trained_run_directory)
    for tag in ("step/lr", "step/loss", "epoch/train_loss", "epoch/val_loss"):
        assert read_scalars("run", tag) == read_scalars(trained_run_directory, tag)


def test_a_run_with_every_recipe_setting_resumes_exactly_and_saves_the_averaged_weights(
    colour_dataset_directory, set_step_hook
):
    settings = ["optimiser=adamw", "lr=0.01", "label_smoothing=0.1", "mixup=0.4", "ema_decay=0.9", "epochs=2"]
    settings += ["difference_seconds=0.1", "stack_differences=true", "size=16x24", "crop=zoom", "views=stretch"]
    settings += ["augment=colour,grey,rotate,erase"]
    train_tiny_model(colour_dataset_directory, *settings, output_directory="uninterrupted")
    set_step_hook(STEPS_PER_EPOCH + 2, create_signal_hook())
    train_tiny_model(colour_dataset_directory, *settings, expected_status=130)
    train_tiny_model(colour_dataset_directory, *settings)
    assert_same_weights("run", "uninterrupted")

    checkpoint = load_checkpoint("run/last.pt")
    assert checkpoint.input_spec.view_shape == (12, 3, 16, 24)
    assert not checkpoint.state_dict["frames.0.weight"].equal(checkpoint.resume["training_weights"]["frames.0.weight"])
    run_cli("eval", "run", "--data", colour_dataset_directory, "--out", "scores", *TINY_MODEL_ARGUMENTS)
    assert Path("scores/scores.csv").read_text() == Path("run/test/scores.csv").read_text()


def test_worse_epochs_do_not_overwrite_the_best_checkpoint(colour_dataset_directory, set_step_hook):
    def corrupt_weights(network, logits):
        network.classify[1].bias.data[0] += 1000
        return create_signal_hook()(network, logits)

    set_step_hook(2 * STEPS_PER_EPOCH + 1, corrupt_weights)
    train_tiny_model(colour_dataset_directory, "epochs=4", expected_status=130)
    best = Path("run/best.pt").read_bytes()
    train_tiny_model(colour_dataset_directory, "epochs=4")
    assert Path("run/best.pt").read_bytes() == best
    assert read_results_json()["epoch"] <= 2
    assert read_results_json()["metrics"]["top1"] == 1


@pytest.mark.parametrize("failing_write", [2, 3])
def test_a_kill_while_saving_preserves_the_previous_checkpoint(
    failing_write, colour_dataset_directory, trained_run_directory, monkeypatch
):
    """The second write is of best.pt, and the third of last.pt."""
    write_numbers = itertools.count(1)
    save = torch.save

    def save_truncated(content, file):
        save(content, file)
        if next(write_numbers) == failing_write:
            file.truncate(file.tell() // 2)
            raise SystemExit(137)

    monkeypatch.setattr(torch, "save", save_truncated)
    train_tiny_model(colour_dataset_directory, expected_status=137)
    assert f"from step {STEPS_PER_EPOCH} of" in train_tiny_model(colour_dataset_directory)
    assert_same_weights("run", trained_run_directory)
    assert read_results_json()["best"] == read_results_json(trained_run_directory)["best"]


def test_a_loss_that_is_not_finite_stops_the_run_and_corrupts_no_checkpoint(colour_dataset_directory, set_step_hook):
    set_step_hook(STEPS_PER_EPOCH + 2, lambda network, logits: logits * torch.nan)
    assert f"diverged at step {STEPS_PER_EPOCH + 2}" in train_tiny_model(
        colour_dataset_directory, "save_minutes=0", expected_status=1
    )
    assert load_checkpoint("run/last.pt").resume["progress"]["step"] == STEPS_PER_EPOCH + 1
    assert all(tensor.isfinite().all() for tensor in load_last_weights("run").values())


def test_step_results_are_read_in_groups_and_a_late_read_names_the_diverged_step(
    colour_dataset_directory, set_step_hook, monkeypatch
):
    group_sizes = []
    read_results = StepQueue.read_results

    def record_read(queue, stop_requested):
        results = read_results(queue, stop_requested)
        group_sizes.append(len(results.steps))
        return results

    monkeypatch.setattr(StepQueue, "read_results", record_read)
    monkeypatch.setattr(step_queue, "_READ_INTERVAL_SECONDS", 3600)
    set_step_hook(STEPS_PER_EPOCH + 2, lambda network, logits: logits * torch.nan)
    assert f"diverged at step {STEPS_PER_EPOCH + 2}" in train_tiny_model(colour_dataset_directory, expected_status=1)
    assert group_sizes == [1, STEPS_PER_EPOCH - 1] * 2
    assert load_checkpoint("run/last.pt").resume["progress"]["step"] == STEPS_PER_EPOCH
    assert all(tensor.isfinite().all() for tensor in load_last_weights("run").values())


def test_the_fused_optimiser_survives_a_skipped_first_step_and_takes_saved_momentum():
    def create_model_and_optimiser(fused):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 4)
        return model, create_optimiser(model, Config(), has_new_head=False, fused=fused)

    def run_step(model, optimiser, scaler, gain):
        optimiser.zero_grad()
        scaler.scale(model(torch.ones(4)).sum() * gain).backward()
        scaler.step(optimiser)
        scaler.update()

    scaler = torch.amp.GradScaler("cpu")
    reference, fused, resumed = (create_model_and_optimiser(fused) for fused in (False, True, True))
    for gain in (torch.inf, 1):
        run_step(*reference, scaler, gain)
        run_step(*fused, scaler, gain)
    reference_model, reference_optimiser = reference
    resumed_model, resumed_optimiser = resumed
    resumed_model.load_state_dict(reference_model.state_dict())
    load_optimiser_state(resumed_optimiser, reference_optimiser.state_dict())
    for model, optimiser in (reference, fused, resumed):
        run_step(model, optimiser, scaler, 1)
        torch.testing.assert_close(model.state_dict(), reference_model.state_dict())
    assert resumed_optimiser.param_groups[0]["fused"]


def test_a_directory_with_other_settings_other_data_or_unrelated_files_is_rejected(
    colour_dataset_directory, dataset_directory
):
    train_tiny_model(colour_dataset_directory, "epochs=1")
    before = hash_files("run")
    assert "lr 0.05, not 0.1" in train_tiny_model(colour_dataset_directory, "epochs=1", "lr=0.1", expected_status=1)
    assert "fingerprint" in train_tiny_model(dataset_directory, "epochs=1", expected_status=1)
    with open_run_directory(Path("run")):
        assert "Another run" in train_tiny_model(colour_dataset_directory, "epochs=1", expected_status=1)
    assert hash_files("run") == before
    Path("config.yaml").write_text("mine")
    assert "not a run directory" in train_tiny_model(colour_dataset_directory, output_directory=".", expected_status=1)


def test_accumulation_and_ranks_do_not_change_a_step(colour_dataset_directory):
    settings = ["model=tiny_models:create_deterministic_network", "epochs=2"]
    train_tiny_model(colour_dataset_directory, *settings, output_directory="whole")
    train_tiny_model(colour_dataset_directory, *settings, "accumulate=4", output_directory="parts")
    run_torchrun(
        2,
        "-m",
        "vidprep",
        "train",
        *TINY_RUN_ARGUMENTS,
        *settings,
        "precision=float32",
        "accumulate=2",
        "--data",
        colour_dataset_directory,
        "--out",
        "ranks",
    )
    assert_same_weights("parts", "whole", 1e-5)
    assert_same_weights("ranks", "whole", 1e-5)
    assert read_results_json("ranks")["metrics"] == read_results_json("whole")["metrics"]
    assert "multiple of 3" in train_tiny_model(colour_dataset_directory, "accumulate=3", expected_status=1)


def test_partial_batch_norm_holds_in_every_epoch(colour_dataset_directory):
    train_tiny_model(colour_dataset_directory, "partial_bn=true")
    weights = load_last_weights("run")
    assert weights["frames.1.running_mean"].any()
    assert not weights["frames.4.running_mean"].any()
    assert not weights["frames.4.bias"].any()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("setting", ["precision=float16", "precision=bfloat16", "compile=true", "backend=dali"])
def test_training_converges_with_each_performance_setting(setting, device, colour_dataset_directory):
    if setting == "backend=dali":
        pytest.importorskip("nvidia.dali")
    train_tiny_model(colour_dataset_directory, setting, f"device={device}")
    assert read_results_json()["metrics"]["top1"] == 1


@pytest.mark.download
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_resnet_resumes_and_is_fine_tuned(device, colour_dataset_directory):
    """From real ImageNet weights."""
    settings = [
        "quick",
        "model=tpenet",
        "size=32",
        "segments=2",
        "epochs=1",
        "warmup_steps=0",
        f"device={device}",
        "--data",
        colour_dataset_directory,
    ]
    assert "ImageNet" in run_cli("train", *settings, "--out", "first")
    assert "Newly initialised: nothing" in run_cli("train", *settings, "init=first", "epochs=0", "--out", "second")
    assert read_results_json("second")["metrics"] == read_results_json("first")["metrics"]
    assert (
        json.loads(run_cli("eval", "first", "--data", colour_dataset_directory, "--json"))["top1"]
        == read_results_json("first")["metrics"]["top1"]
    )


def test_a_torchvision_model_trains_on_a_dataset_with_no_held_out_split():
    for number in range(4):
        write_video(f"source/train/{'ab'[number % 2]}/{number}.avi", generate_tinted_frames("red", number, 4))
    model = ["model=torchvision.models.video:r3d_18", "layout=CTHW", "size=16", "epochs=1", "batch_size=4"]
    assert "no score" in train_tiny_model(build_folder_dataset("source").path, *model)


def test_a_model_is_not_scored_on_what_it_or_an_ancestor_trained_on(colour_dataset_directory):
    train_tiny_model(colour_dataset_directory, "protocol=split1")
    clip_count = sum(
        row["split"] == "test" for row in csv.DictReader((colour_dataset_directory / "manifests/split2.csv").open())
    )
    assert f"trained on {clip_count} of the {clip_count} test" in run_cli(
        "eval",
        "run",
        "--data",
        colour_dataset_directory,
        "--protocol",
        "split2",
        *TINY_MODEL_ARGUMENTS,
        expected_status=1,
    )
    assert "has trained on" in train_tiny_model(
        colour_dataset_directory, "protocol=split2", "init=run", output_directory="child", expected_status=1
    )
    assert "not a held-out score" in run_cli(
        "eval", "run", "--data", colour_dataset_directory, "--split", "train", *TINY_MODEL_ARGUMENTS
    )


def test_a_run_without_its_last_checkpoint_is_not_overwritten(colour_dataset_directory, trained_run_directory):
    shutil.copytree(trained_run_directory, "run", ignore=shutil.ignore_patterns("last.pt"))
    before = hash_files("run")
    assert "init=run/best.pt" in train_tiny_model(colour_dataset_directory, "epochs=1", expected_status=1)
    assert hash_files("run") == before


def test_a_run_resumes_without_its_best_checkpoint_and_after_changes_outside_its_protocol(
    colour_dataset_directory, trained_run_directory
):
    checkpoint = load_checkpoint(trained_run_directory / "last.pt")
    checkpoint.data |= {"content": "other", "longest_seconds": 60}
    checkpoint.resume["progress"]["history"][0]["held_out_top1"] = 2
    Path("run").mkdir()
    checkpoint.save(Path("run/last.pt"))
    assert "best.pt is missing" in train_tiny_model(colour_dataset_directory)
    assert (read_results_json()["headline"], read_results_json()["epoch"]) == ("last", 3)


def test_the_test_split_is_deferred_in_a_protocol_without_val(colour_dataset_directory):
    assert "test is not scored yet" in train_tiny_model(
        colour_dataset_directory, "protocol=split1", "epochs=1", "test=false"
    )
    assert "test_top1" not in Path("run/metrics.csv").read_text()
    assert not Path("run/test").exists()
    assert "The last epoch, on test" in train_tiny_model(colour_dataset_directory, "protocol=split1", "epochs=1")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["dropout=0.9", "shift=2110"], "cannot take shift, dropout"),
        (["model=tsm", "layout=CTHW"], "takes TCHW"),
        (["clip_gradient=1,000"], "ambiguous"),
        ([f"seed={2**64}"], "less than 2**64"),
        (["size=5", "segments=1", "batch_size=1"], "Increase batch_size"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(settings, expected, colour_dataset_directory):
    assert expected in train_tiny_model(colour_dataset_directory, *settings, expected_status=1)


def test_a_full_disk_under_the_tensorboard_log_gives_one_message(colour_dataset_directory, monkeypatch):
    def raise_disk_full(writer, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_disk(network, logits):
        monkeypatch.setattr(RecordWriter, "write", raise_disk_full)
        return logits

    monkeypatch.setattr(tiny_models, "training_hook", fill_disk)
    assert "No space left on device" in train_tiny_model(colour_dataset_directory, expected_status=1)
