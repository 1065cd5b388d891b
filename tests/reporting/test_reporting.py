"""The commands `preview`, `report` and `export`, and the functions `write_report` and `export_dataset`."""

import base64
import csv
import io
import os
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from archive_helpers import create_zip, write_files
from browser import get_chromium_command
from helpers import build_folder_dataset, hash_files, list_clip_ids, run_cli, write_clip
from PIL import Image

import vidprep
from vidprep.errors import CorruptDataError, UsageError
from vidprep.loaders import ClipLoader
from vidprep.reporting.export import ExportResult, export_dataset
from vidprep.reporting.report import write_report

HTML_INJECTION = '<img src=x onerror="document.title=1"><script>document.title=2<script>'
UNSAFE_IDS = [
    f"=cmd|' calc'!A0/{HTML_INJECTION}",
    "=cmd|' calc'!A0/{{ 7 * 7 }} two words",
    f"@b&amp;/{'é' * 150}",
    "@b&amp;/-1;+2",
]


@pytest.fixture
def unsafe_dataset():
    """A dataset whose names contain HTML, template syntax and formulas. Its first two clips are identical."""
    videos = [write_clip("v.avi", number).read_bytes() for number in (0, 0, 1, 3)]
    files = {f"{clip_id}.avi": video for clip_id, video in zip(UNSAFE_IDS, videos, strict=True)}
    write_files({"x.zip": create_zip(files | {"@b&amp;/<b>.avi": b""})})
    return build_folder_dataset("x.zip", "--allow-missing")


class ParsedPage(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = set()
        self.sources = []
        self.text = ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def load_in_browser(file):
    """Return the page after Chromium has loaded it and run any script in it."""
    command = [*get_chromium_command("profile"), "--dump-dom", Path(file).absolute().as_uri()]
    return ParsedPage(subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout)


def test_the_report_is_self_contained(hockey_directory):
    run_cli("report", hockey_directory, "--out", "report.html")
    page = load_in_browser("report.html")
    description = vidprep.open_dataset(hockey_directory).description
    assert len(page.sources) == 8 + 2 * sum(description["duplicates"].values())
    assert all(
        Image.open(io.BytesIO(base64.b64decode(source.removeprefix("data:image/jpeg;base64,")))).height == 96
        for source in page.sources
    )
    expected = [
        "320 x 256",
        "25 fps",
        "Overlap, 32 frames",
        "fi253_xvid",
        "fi100_xvid: not in the sources",
        "Bermejo Nievas",
    ]
    assert all(
        text in page.text
        for text in [*expected, *(protocol["fingerprint"] for protocol in description["protocols"].values())]
    )


def test_unsafe_names_are_escaped_in_the_report(unsafe_dataset):
    run_cli("report", "out")
    page = load_in_browser("out/report.html")
    assert "script" not in page.tags
    assert all(source.startswith("data:image/jpeg") for source in page.sources)
    assert all(text in page.text for text in [*UNSAFE_IDS, "@b&amp;/<b>", "out: dataset report"])


def test_unsafe_names_are_escaped_in_tables_and_round_trip(unsafe_dataset):
    run_cli("export", "out")
    for file in ("out/manifests/default.csv", "out/duplicates.csv", "out-frames/folders.csv"):
        rows = list(csv.reader(Path(file).read_text().splitlines()))
        assert len(rows) > 1
        assert not [cell for row in rows for cell in row if cell.startswith(("=", "@", "+", "-"))]
    run_cli("split", "out", "--import", shutil.copy("out/manifests/default.csv", "again.csv"))
    assert list_clip_ids(vidprep.open_dataset("out"), protocol="again") == sorted(UNSAFE_IDS)


def test_the_preview_shows_the_loaders_pixels(dataset_directory):
    run_cli(
        "preview", dataset_directory, "--out", "sheet.png", "--clips", 3, "--segments", 4, "--size", 64, "--seed", 5
    )
    batch = next(
        iter(ClipLoader(dataset_directory, "train", 3, segments=4, size=64, seed=5, dtype=torch.uint8, backend="cpu"))
    )
    rows = np.array(Image.open("sheet.png")).reshape(3, -1, 4, 64, 3)
    assert np.array_equal(rows[:, -64:].transpose(0, 2, 4, 1, 3), batch["video"])
    assert (rows[:, :-64].min(axis=(1, 2, 3, 4)) < 100).all()  # Each has a caption.


@pytest.mark.filterwarnings("ignore")
def test_mmaction2_reads_an_export(unsafe_dataset):
    datasets = pytest.importorskip("mmaction.datasets")
    run_cli("export", "out", "--out", "exported")
    pipeline = [datasets.SampleFrames(clip_len=10, test_mode=True), datasets.RawFrameDecode()]
    mmaction_dataset = datasets.RawframeDataset(
        "exported/train.txt", pipeline, data_prefix={"img": "exported/frames"}, test_mode=True
    )
    assert len(mmaction_dataset) == len(unsafe_dataset.clips("train")) == 4
    for sample, clip in zip(mmaction_dataset, unsafe_dataset.clips("train"), strict=False):
        assert sample["label"] == clip.label
        assert np.array_equal(sample["imgs"], unsafe_dataset.read_frames(clip.id))
    assert "not empty" in run_cli("export", "out", "--out", "exported", expected_status=1)


def test_write_report_returns_its_path_and_prints_nothing(dataset_directory, capfd):
    shutil.copytree(dataset_directory, "data")
    assert write_report("data") == Path("data/report.html")
    assert write_report(vidprep.open_dataset("data")) == Path("data/report.html").absolute()
    assert write_report(Path("data"), output_path="other.html") == Path("other.html")
    assert capfd.readouterr() == ("", "")
    assert "data: dataset report" in ParsedPage(Path("other.html").read_text()).text
    assert Path("other.html").read_bytes() == Path("data/report.html").read_bytes()


def test_write_report_raises_usage_errors_for_invalid_paths(dataset_directory):
    with pytest.raises(UsageError, match="no dataset"):
        write_report("missing")
    with pytest.raises(UsageError, match=r"missing/report\.html"):
        write_report(dataset_directory, output_path="missing/report.html")


def test_export_dataset_returns_what_it_wrote_and_prints_nothing(capfd, monkeypatch):
    write_clip("source/train/a/long.avi", 0, 3)
    write_clip("source/train/b/short.avi", 1, 2)
    write_clip("source/test/a/unused.avi", 2, 2)
    write_clip("source/test/b/long.avi", 3, 4)
    build_folder_dataset("source")
    Path("subset.csv").write_text("id,split\ntrain/a/long,train\ntrain/b/short,train\ntest/b/long,val\n")
    run_cli("split", "out", "--import", "subset.csv")
    capfd.readouterr()
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)  # Progress bars are only ever shown on a terminal.

    result = export_dataset("out", protocol="subset")
    assert capfd.readouterr() == ("", "")
    assert result == ExportResult(
        directory=Path("out-frames"),
        list_files=(Path("out-frames/train.txt"), Path("out-frames/val.txt")),
        short_clip_ids=("train/b/short",),
    )
    assert [file.read_text() for file in result.list_files] == [
        "train/a/long 3 0\ntrain/b/short 2 1\n",
        "test/b/long 4 1\n",
    ]
    assert len(list(result.directory.rglob("*.jpg"))) == 9

    export_dataset(vidprep.open_dataset("out"), output_directory="new/export", protocol="subset", progress=True)
    assert "Exporting" in capfd.readouterr().err
    assert hash_files("new/export") == hash_files("out-frames")
    assert "under 3 frames (2):\n  test/a/unused\n  train/b/short" in run_cli("export", "out", "--out", "all")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"protocol": "missing"}, "no protocol 'missing'"),
        ({"output_directory": "."}, "not empty"),
        ({"output_directory": "file/export"}, "file"),
    ],
)
def test_export_dataset_refuses_invalid_options_and_writes_nothing(options, cause, dataset_directory):
    Path("file").touch()
    with pytest.raises(UsageError, match=cause):
        export_dataset(dataset_directory, **options)
    assert os.listdir() == ["file"]


def test_a_failed_export_leaves_no_partial_output(dataset_directory):
    shutil.copytree(dataset_directory, "data")
    next(Path("data/shards").iterdir()).write_bytes(b"")
    with pytest.raises(CorruptDataError):
        export_dataset("data")
    assert os.listdir() == ["data"]
