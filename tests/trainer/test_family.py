"""Training, pooling and using a whole family of folds."""

import csv
import json
import shutil
import signal
from pathlib import Path

import pytest
import tiny_models
import torch
from helpers import TINY_MODEL_ARGUMENTS, run_cli, train_tiny_model

import vidprep
from vidprep.trainer import compare_runs, evaluate_checkpoint, load_checkpoint

FOLDS = ["split1", "split2", "split3"]


@pytest.fixture(scope="module", autouse=True)
def skip_training_curves():
    """Drawing curves.png takes longer than training these folds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vidprep.trainer.run_directory.plot_training_curves", lambda path, history: None)
        yield


@pytest.fixture(scope="module")
def family_directory(colour_dataset_directory, tmp_path_factory, skip_training_curves):
    directory = tmp_path_factory.mktemp("family") / "run"
    train_family(colour_dataset_directory, output_directory=directory)
    return directory


def train_family(data, *settings, **options):
    return train_tiny_model(data, "protocol=split", "epochs=1", *settings, **options)


def read_results(directory):
    return json.loads(Path(directory, "results.json").read_text())


def forbid_training(monkeypatch):
    monkeypatch.setattr(tiny_models, "training_hook", lambda network, logits: pytest.fail("a training step ran"))


def test_a_family_pools_the_held_out_clips_of_its_folds(family_directory):
    results = read_results(family_directory)
    fold_metrics = {fold: read_results(family_directory / fold)["metrics"] for fold in FOLDS}
    assert {name: fold["metrics"] for name, fold in results["folds"].items()} == fold_metrics
    assert results["metrics"].keys() == fold_metrics["split1"].keys()
    correct_count = sum(metrics["top1"] * metrics["clips"] for metrics in fold_metrics.values())
    assert (results["metrics"]["clips"], results["metrics"]["top1"]) == (40, pytest.approx(correct_count / 40))
    assert results["coverage"] == {"distinct_clips": 40, "repeated_clips": 0, "unscored_clips": 0}
    rows = list(csv.DictReader((family_directory / "test/scores.csv").read_text().splitlines()))
    assert (len({row["id"] for row in rows}), {row["fold"] for row in rows}) == (40, set(FOLDS))
    (row,) = compare_runs(family_directory)
    assert (row["protocols"], row["top1_interval"]) == (["split"], results["metrics"]["top1_interval"])


def test_folds_that_were_trained_singly_are_pooled_without_training(
    family_directory, colour_dataset_directory, monkeypatch
):
    for fold in FOLDS:
        shutil.copytree(family_directory / fold, f"run/{fold}")
    Path("run/notes.txt").write_text("")
    old_results = read_results("run/split2")
    del old_results["metrics"]["groups"]  # As 0.2.0 wrote it.
    Path("run/split2/results.json").write_text(json.dumps(old_results))
    forbid_training(monkeypatch)
    assert "The folds pooled, on test:" in train_family(colour_dataset_directory)
    assert read_results("run") == read_results(family_directory)


def test_an_interrupted_family_resumes_with_the_same_weights(family_directory, colour_dataset_directory, monkeypatch):
    def interrupt_second_fold(network, logits):
        if Path("run/split2").exists():
            signal.raise_signal(signal.SIGINT)
        return logits

    monkeypatch.setattr(tiny_models, "training_hook", interrupt_second_fold)
    train_family(colour_dataset_directory, expected_status=130)
    assert not Path("run/results.json").exists()
    assert "not a finished run" in run_cli("compare", "run", expected_status=1)
    monkeypatch.setattr(tiny_models, "training_hook", None)
    assert "Resuming from step 1 of" in train_family(colour_dataset_directory)
    assert read_results("run")["metrics"] == read_results(family_directory)["metrics"]
    weights, expected = (load_checkpoint(Path(run, "split2")).state_dict for run in ("run", family_directory))
    torch.testing.assert_close(weights, expected, atol=0, rtol=0)


def test_conflicts_are_refused_before_any_fold_trains(
    family_directory, colour_dataset_directory, trained_run_directory, monkeypatch
):
    data = colour_dataset_directory
    forbid_training(monkeypatch)
    shutil.copytree(family_directory / "split3", "run/split3")
    assert "lr 0.05, not 0.01" in train_family(data, "lr=0.01", expected_status=1)
    assert "has trained on" in train_family(
        data, f"init={family_directory}/split1", output_directory="new", expected_status=1
    )
    assert not Path("new").exists()
    assert "contains a single run" in train_family(data, output_directory=trained_run_directory, expected_status=1)
    assert "a family of folds: split." in train_family(data, "protocol=fold", expected_status=1)
    assert "contains no fold" in train_family(data, output_directory=".", expected_status=1)
    assert "is not a run directory" in train_tiny_model(data, output_directory=family_directory, expected_status=1)


def test_a_family_initialises_a_family_but_is_not_a_single_model(family_directory, colour_dataset_directory):
    data = colour_dataset_directory
    train_family(data, f"init={family_directory}", "epochs=0")
    assert read_results("run/split2")["config"]["init"] == str(family_directory / "split2")
    advice = f"Name one, as in {family_directory / 'split1'}"
    assert advice in train_tiny_model(data, f"init={family_directory}", output_directory="single", expected_status=1)
    video = data.parent / "source/red/1.avi"
    assert advice in run_cli("predict", family_directory, video, *TINY_MODEL_ARGUMENTS, expected_status=1)


def test_no_score_is_pooled_until_every_fold_has_scored_test(family_directory, colour_dataset_directory):
    shutil.copytree(family_directory / "split1", "run/split1")
    assert "no pooled score" in train_family(colour_dataset_directory, "test=false")
    assert read_results("run")["metrics"] is None
    assert not Path("run/split2/test").exists()
    train_family(colour_dataset_directory)
    assert read_results("run")["metrics"] == read_results(family_directory)["metrics"]


def test_val_is_pooled_until_test_is_scored(colour_dataset_directory):
    shutil.copytree(colour_dataset_directory, "data")
    run_cli("split", "data", "--folds", 2, "--val", 0.2, "--name", "cv")
    output = train_tiny_model("data", "protocol=cv", "epochs=1", "test=false")
    assert "pooled, on val (test is not scored yet)" in output
    metrics = read_results("run")["metrics"]
    assert metrics["selection_clips"] == metrics["clips"]
    assert not list(Path("run").rglob("test"))
    assert "not a held-out score" not in train_tiny_model("data", "protocol=cv", "epochs=1")
    assert read_results("run")["metrics"]["clips"] == 40


def test_overlapping_folds_count_each_prediction_and_report_leaks(colour_dataset_directory, monkeypatch):
    source = colour_dataset_directory.with_name("source")
    shutil.copytree(source, "source")
    shutil.copy("source/red/1.avi", "source/red/copy.avi")
    data = vidprep.build_dataset("folder", ["source"], output_directory="data")
    held_out_ids = {"cv1": {"red/1", "red/3", "blue/0"}, "cv2": {"red/3", "red/5"}}
    for name, test_ids in held_out_ids.items():
        rows = [f"{clip.id},{'test' if clip.id in test_ids else 'train'}" for clip in data.clips()]
        Path(f"{name}.csv").write_text("\n".join(["id,split", *rows]))
        run_cli("split", "data", "--import", f"{name}.csv")
    monkeypatch.setattr(vidprep.Dataset, "get_protocol_family", lambda _, name: "cv" if name in held_out_ids else None)

    output = train_tiny_model("data", "protocol=cv", "epochs=0")
    results = read_results("run")
    assert results["coverage"] == {"distinct_clips": 4, "repeated_clips": 1, "unscored_clips": 37}
    assert [results["metrics"][key] for key in ("clips", "groups")] == [5, 4]
    for text in ("1 clips leak", "no clips of blue", "without the 1 that share", "1 of the 4 distinct", "37 other"):
        assert text in output
    train_tiny_model("data", "protocol=cv-clean", "epochs=0", output_directory="clean")
    assert list(read_results("clean")["folds"]) == ["cv1-clean", "cv2"]
    assert "without_shared" not in read_results("clean")["metrics"]


def test_eval_pools_a_family_and_the_report_opens_both(family_directory, colour_dataset_directory):
    options = ["--data", colour_dataset_directory, "--out", "scores", *TINY_MODEL_ARGUMENTS]
    assert "split3: top-1" in run_cli("eval", family_directory, *options)
    results = json.loads(Path("scores/metrics.json").read_text())
    expected = read_results(family_directory)
    assert {key: results[key] for key in expected["metrics"]} == expected["metrics"]
    assert (list(results["folds"]), results["fingerprint"]) == (FOLDS, expected["data"]["fingerprint"])
    for directory in ("scores", family_directory):
        run_cli("report", colour_dataset_directory, "--run", directory, "--out", "page.html")
        assert "By fold" in Path("page.html").read_text()
    assert "has trained on" in run_cli("eval", family_directory, "--protocol", "split1", *options, expected_status=1)
    shutil.copytree(family_directory / "split1", "run/split1")
    assert "not a finished family" in run_cli("eval", "run", *options, expected_status=1)


def test_eval_scores_another_dataset_with_every_model_or_on_every_fold(family_directory, dataset_directory):
    shutil.copytree(dataset_directory, "pets")
    vidprep.split_dataset("pets", folds=2, name="fold")
    options = {"model": "tiny_models:tiny", "class_map": "cats=red,dogs=blue", "output_directory": "scores"}
    results = evaluate_checkpoint(family_directory, "pets", **options)
    assert results["clips"] == 3 * results["coverage"]["repeated_clips"] > 0
    results = evaluate_checkpoint(family_directory / "split1", "pets", protocol="fold", **options)
    assert results["coverage"] == {"distinct_clips": 12, "repeated_clips": 0, "unscored_clips": 0}
    with pytest.raises(vidprep.UsageError, match="has 3 folds, but the family fold has 2"):
        evaluate_checkpoint(family_directory, "pets", protocol="fold", **options)
