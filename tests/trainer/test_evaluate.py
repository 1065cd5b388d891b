"""`vidprep eval` and `vidprep compare`."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    TINY_MODEL_ARGUMENTS,
    build_folder_dataset,
    generate_texture,
    generate_tinted_frames,
    run_cli,
    run_torchrun,
    train_tiny_model,
    write_image,
    write_video,
)

import vidprep
from vidprep.scores import compute_metrics
from vidprep.trainer import compare_runs, load_checkpoint


def run_eval(checkpoint, data, *options):
    return json.loads(
        run_cli("eval", checkpoint, "--data", data, "--json", "--out", "scores", *TINY_MODEL_ARGUMENTS, *options)
    )


def write_test_clips(*classes, directory="source", count=3):
    for name in classes:
        for number in range(count):
            write_video(f"{directory}/test/{name}/{number}.avi", generate_tinted_frames(name, 100 + number, 6))
    return directory


def test_metrics_handle_few_classes_and_classes_with_no_clips():
    three_classes = compute_metrics(np.array([0, 0, 2]), np.eye(3), "abc")
    assert (three_classes["top1"], three_classes["mean_class_accuracy"]) == (pytest.approx(2 / 3), 0.75)
    one_class = compute_metrics(np.array([0, 0]), np.array([[0.9, 0.1], [0.8, 0.2]]), "ab")
    assert "top5" not in one_class
    assert [one_class[key] for key in ("positive", "precision", "recall", "auc")] == ["b", None, None, None]
    json.dumps([three_classes, one_class], allow_nan=False)


def test_metrics_match_known_values():
    second_class_scores = np.array([0.1, 0.4, 0.35, 0.8, 0.6])
    labels = np.array([0, 0, 1, 1, 0])
    scores = np.stack([1 - second_class_scores, second_class_scores], 1)
    for positive, expected in (("b", [1 / 2, 1 / 2, 4 / 6]), ("a", [2 / 3, 2 / 3, 4 / 6])):
        assert [
            compute_metrics(labels, scores, "ab", positive)[key] for key in ("precision", "recall", "auc")
        ] == pytest.approx(expected)
    probabilities = np.tile(np.arange(7.0), (100, 1))
    results = compute_metrics(np.repeat([6, 2, 1], [90, 6, 4]), probabilities, "abcdefg")
    assert (results["top1"], results["top5"]) == (0.9, 0.96)
    assert results["top1_interval"] == pytest.approx([0.8256, 0.9448], abs=1e-4)


def test_classes_are_matched_by_name(trained_run_directory):
    default_order = run_eval(trained_run_directory, build_folder_dataset(write_test_clips("red", "blue")).path)
    reversed_order = run_eval(
        trained_run_directory, build_folder_dataset("source", "--classes", "red,blue", output_directory="swapped").path
    )
    assert default_order["confusion"] == reversed_order["confusion"] == [[3, 0], [0, 3]]
    assert "no class 'green'" in run_cli(
        "eval",
        trained_run_directory,
        "--data",
        build_folder_dataset(write_test_clips("green"), output_directory="more").path,
        *TINY_MODEL_ARGUMENTS,
        expected_status=1,
    )


def test_any_number_of_ranks_gives_the_same_scores(trained_run_directory):
    data = build_folder_dataset(write_test_clips("red", count=2))
    single_rank_results = run_eval(trained_run_directory, data.path, "--views", "accurate", "--device", "cpu")
    command = [
        "eval",
        trained_run_directory,
        "--data",
        data.path,
        "--json",
        "--out",
        "three",
        "--views",
        "accurate",
        *TINY_MODEL_ARGUMENTS,
    ]
    command += ["--device", "cpu"]
    assert json.loads(run_torchrun(3, "-m", "vidprep", *command).splitlines()[-1]) == single_rank_results | {
        "out": "three"
    }
    assert Path("three/scores.csv").read_text() == Path("scores/scores.csv").read_text()
    assert single_rank_results["clips"] == 2


def test_eval_accepts_a_backend_and_reports_the_reason_for_its_choice(trained_run_directory, colour_dataset_directory):
    pytest.importorskip("nvidia.dali")
    for backend in ("cpu", "dali"):
        results = run_eval(trained_run_directory, colour_dataset_directory, "--backend", backend)
        assert (results["backend"], results["top1"]) == (backend, 1)
    output = run_cli(
        "eval",
        trained_run_directory,
        "--data",
        colour_dataset_directory,
        "--device",
        "cpu",
        "--out",
        "scores",
        *TINY_MODEL_ARGUMENTS,
    )
    assert "Loaded with the cpu backend because the device is cpu." in output


def test_training_clips_are_detected_after_renaming_or_cutting(trained_run_directory, colour_dataset_directory):
    clip_id = vidprep.open_dataset(colour_dataset_directory).clips("train")[0].id
    Path("source/test/red").mkdir(parents=True)
    shutil.copy(colour_dataset_directory.parent / f"source/{clip_id}.avi", "source/test/red/renamed.avi")
    Path("cuts.csv").write_text("video,label,start,end,split\nrenamed,red,0.2,0.6,test\n")
    for data in (
        build_folder_dataset("source"),
        build_folder_dataset("source", "--annotations", "cuts.csv", output_directory="cut"),
    ):
        assert "trained on 1 of the 1" in run_cli(
            "eval", trained_run_directory, "--data", data.path, *TINY_MODEL_ARGUMENTS, expected_status=1
        )


def test_cuts_of_a_published_dataset_are_identified_by_their_source(hockey_directory, real_data_directory):
    train_tiny_model(hockey_directory, "epochs=1")
    run_cli("build", "expanded", real_data_directory / "hockey", "--out", "expanded")
    assert "such as hockey/" in run_cli("eval", "run", "--data", "expanded", *TINY_MODEL_ARGUMENTS, expected_status=1)


def test_a_split_that_leaks_is_scored_with_and_without_the_leaked_clips(colour_dataset_directory):
    shutil.copytree(colour_dataset_directory.parent / "source", "source/train")
    shutil.copy("source/train/red/1.avi", Path(write_test_clips("red", "blue"), "test/red/copy.avi"))
    assert "without the 1 that share footage" in train_tiny_model(build_folder_dataset("source").path)
    results = run_eval("run", "out")
    assert (results["clips"], results["without_shared"]["clips"]) == (7, 6)
    rows = csv.DictReader(Path("scores/scores.csv").read_text().splitlines())
    assert [row["id"] for row in rows if row["shares_footage"] == "1"] == ["test/red/copy"]
    assert "1 clips leak" in run_cli("compare", "run")


def test_an_unlabelled_split_gives_a_submission(trained_run_directory):
    for clip_id, colour in enumerate(["red", "blue", "blue", "red"], 1):
        write_image(f"source/{clip_id}/00001.jpg", generate_tinted_frames(colour, 200 + clip_id, 1)[0])
    for name, text in {"labels": "red\nblue", "train": "1;red", "validation": "2;blue", "test": "3\n4"}.items():
        Path(f"source/something-something-v1-{name}.csv").write_text(text)
    run_cli("build", "sthv1", "source", "--out", "out", "--allow-missing")
    assert run_eval(trained_run_directory, "out")["split"] == "val"
    assert run_eval(trained_run_directory, "out")["audited"] is False
    assert run_eval(trained_run_directory, "out", "--split", "test")["unlabelled"] == 2
    assert Path("scores/submission.csv").read_text() == "3;blue\n4;red\n"


def test_compare_averages_only_folds_and_seeds_of_one_config(colour_dataset_directory, trained_run_directory):
    runs = {
        "a": ["protocol=split1"],
        "b": ["protocol=split1", "seed=1"],
        "c": ["protocol=split2"],
        "d": ["protocol=split2", "lr=0.01"],
    }
    for (name, settings), top1 in zip(runs.items(), [0.5, 0.7, 0.9, 0.1], strict=True):
        train_tiny_model(colour_dataset_directory, "epochs=1", *settings, output_directory=name)
        path = Path(name, "results.json")
        results = json.loads(path.read_text())
        path.write_text(json.dumps(results | {"metrics": results["metrics"] | {"top1": top1}}))
    rows = json.loads(run_cli("compare", *runs, "a", trained_run_directory, "--json"))
    assert [(row["runs"], row["top1"]) for row in rows] == [
        (["a", "b", "c"], 0.75),
        (["d"], 0.1),
        ([str(trained_run_directory)], 1),
    ]
    assert "lr=0.01" in run_cli("compare", *runs)
    assert "not a finished run" in run_cli("compare", ".", expected_status=1)


def test_compare_shows_the_papers_result_with_its_conditions(hockey_directory):
    run_cli(
        "train",
        "quick",
        "--data",
        hockey_directory,
        "--out",
        "run",
        "pretrained=false",
        "epochs=0",
        "size=32",
        "segments=2",
    )
    table = run_cli("compare", "run")
    assert "| 98.5 [1]" in table
    assert "from Kinetics" in table
    assert "11.18 M" in table


def write_results_variant(run_directory, protocol, **fields):
    """Copy a run's results.json for another protocol. It has no `protocol_family` unless `fields` sets one."""
    results = json.loads((run_directory / "results.json").read_text())
    del results["protocol_family"]
    results["data"] |= {"protocol": protocol, "fingerprint": f"hash of {protocol}"}
    Path(protocol).mkdir()
    Path(protocol, "results.json").write_text(json.dumps(results | fields))
    return protocol


def test_compare_groups_by_the_stored_family_and_not_by_the_name(trained_run_directory):
    families = {"cv1": "cv", "cv2": "cv", "fold1": None, "fold2": None}
    runs = [
        write_results_variant(trained_run_directory, protocol, protocol_family=family)
        for protocol, family in families.items()
    ]
    assert [row["protocols"] for row in compare_runs(runs)] == [["cv1", "cv2"], ["fold1"], ["fold2"]]


def test_compare_distinguishes_datasets_with_equal_ids_and_other_content(trained_run_directory):
    data_summary = load_checkpoint(trained_run_directory).data | {"content": "12345678"}
    other_run = write_results_variant(trained_run_directory, "other", data=data_summary)
    assert "folder (12345678)" in run_cli("compare", trained_run_directory, other_run)


def test_compare_infers_the_family_of_results_from_0_2_0(trained_run_directory):
    expected_groups = [["fold1", "fold2"], ["fold1-clean", "fold2-clean"], ["block1", "block2"], ["cv1"], ["cv2"]]
    runs = [write_results_variant(trained_run_directory, protocol) for group in expected_groups for protocol in group]
    assert [row["protocols"] for row in compare_runs(runs)] == expected_groups
    new_run = write_results_variant(trained_run_directory, "fold3", protocol_family="fold")
    assert compare_runs([*runs, new_run])[0]["protocols"] == ["fold1", "fold2", "fold3"]


def test_eval_reports_the_clips_that_chose_the_epoch(trained_run_directory, colour_dataset_directory):
    checkpoint = load_checkpoint(trained_run_directory)
    checkpoint.selected_on = None  # As 0.2.0 wrote it.
    checkpoint.save(Path("old.pt"))
    for path in (trained_run_directory, "old.pt"):
        results = run_eval(path, colour_dataset_directory, "--split", "val")
        assert results["selection_clips"] == results["clips"]
    assert "selection_clips" not in run_eval(trained_run_directory, colour_dataset_directory)


def test_eval_and_predict_report_an_unfinished_run(trained_run_directory, colour_dataset_directory):
    checkpoint = load_checkpoint(trained_run_directory / "last.pt")
    checkpoint.epoch = 1
    checkpoint.save(Path("last.pt"))
    assert "not finished" in run_cli("eval", ".", "--data", colour_dataset_directory, *TINY_MODEL_ARGUMENTS)
    assert "not finished" in run_cli(
        "predict", ".", colour_dataset_directory.parent / "source/red/1.avi", *TINY_MODEL_ARGUMENTS
    )
    assert run_eval(trained_run_directory, colour_dataset_directory)["run_finished"]


def test_copies_of_val_clips_and_reencoded_training_clips_are_reported():
    def write_clip(path, seed, codec="mpeg4"):
        write_video(path, [generate_texture(100 * seed + index, (64, 48)) for index in range(12)], codec)

    for seed in range(4):
        write_clip(f"source/train/{'ab'[seed % 2]}/{seed}.avi", seed)
    write_clip("source/val/a/4.avi", 4)
    shutil.copytree("source/val", "source/test")
    output = train_tiny_model(build_folder_dataset("source").path, "epochs=1", "batch_size=4")
    assert "1 test clips are, or share footage with, the val clips" in output
    assert "1 clips chose the epoch" in run_cli("compare", "run")
    write_clip("copies/test/a/copy.mp4", 0, "libx264")
    write_clip("copies/test/b/new.mp4", 9, "libx264")
    results = run_eval("run", build_folder_dataset("copies", output_directory="other").path)
    assert (results["clips"], results["without_shared"]["clips"]) == (2, 1)
