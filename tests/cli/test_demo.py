"""`vidprep demo`."""

import json
from pathlib import Path

from helpers import run_cli


def test_demo_trains_an_accurate_model_and_runs_prediction():
    output = run_cli("demo")
    results = json.loads(Path("runs/demo/results.json").read_text())
    assert results["metrics"]["top1"] > 0.7
    assert "tour.mp4: 23 windows" in output
