"""`vidprep eval --class-map`."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY_MODEL_ARGUMENTS, build_folder_dataset, generate_tinted_frames, run_cli, write_video

from vidprep.errors import UsageError
from vidprep.scores import SplitScores
from vidprep.trainer.class_matching import match_classes


def test_several_classes_of_a_dataset_map_to_one_of_the_model(trained_run_directory):
    for number, (name, colour) in enumerate([("ruby", "red"), ("rose", "red"), ("blue", "blue")]):
        write_video(f"source/test/{name}/0.avi", generate_tinted_frames(colour, 100 + number, 6))
    data = build_folder_dataset("source").path
    command = ["eval", trained_run_directory, "--data", data, "--out", "scores", *TINY_MODEL_ARGUMENTS]
    assert "no class 'rose'" in run_cli(*command, "--class-map", "ruby=red", expected_status=1)
    assert "mapped: ruby=red, rose=red" in run_cli(*command, "--class-map", "ruby=red, rose=red")
    results = json.loads(Path("scores/metrics.json").read_text())
    assert (results["classes"], results["confusion"]) == (["blue", "red"], [[1, 0], [0, 2]])
    run_cli("report", data, "--run", "scores")
    assert "By class before mapping" in Path("scores/report.html").read_text()
    assert "test has no clips of red" in run_cli(*command, "--class-map", "ruby=blue,rose=blue")


@pytest.mark.parametrize(
    ("model", "dataset", "class_map", "expected"),
    [
        ("ab", "ab", {"a": "b", "b": "a"}, ("ab", "ba")),
        ("abc", "ax", {"b": "x", "c": "x"}, ("axx", "ax")),
        ("abc", "abc", {"c": "b"}, ("abb", "abb")),
        ("abc", "ade", {"b": "x", "c": "x", "d": "x", "e": "x"}, ("axx", "axx")),
    ],
)
def test_a_class_map_renames_the_dataset_and_then_the_model(model, dataset, class_map, expected):
    assert match_classes(list(model), list(dataset), class_map, "run") == tuple(map(list, expected))


def test_a_misspelt_class_is_an_error():
    with pytest.raises(UsageError, match="renames 'Fight', which is not a class"):
        match_classes(["fight"], ["fight"], {"Fight": "fight"}, "run")


def test_the_probabilities_of_merged_classes_are_summed():
    probabilities = np.array([[0.3, 0.4, 0.3]] * 3)
    scores = SplitScores(list("xax"), list("123"), np.array([2, 1, -1]), probabilities, np.zeros(3, bool))
    merged = scores.merge_repeated_classes()
    assert (merged.classes, merged.labels.tolist()) == (["x", "a"], [0, 1, -1])
    assert merged.probabilities[0] == pytest.approx([0.6, 0.4])
