"""The documentation's code runs, its commands and settings exist, and its links resolve."""

import re
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from pathlib import Path

import pytest
from archive_helpers import create_zip, read_files, write_files
from helpers import REPOSITORY, generate_tinted_frames, run_cli, wait_until, write_video

from vidprep.cli.arguments import parse_arguments
from vidprep.manifests.recipes import RECIPES
from vidprep.trainer.config import Config, load_config

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"^```(?P<info_string>.+)\n(?P<code>(?s:.*?))^```", re.MULTILINE)
# It excludes targets that contain a colon, which are URLs.
RELATIVE_LINK_PATTERN = re.compile(r"\]\((?P<path>[^)#:]*)#?(?P<anchor>[^):]*)\)")
# With these overrides, a documented training run takes seconds and downloads no weights.
FAST_TRAINING_SETTINGS = ["pretrained=false", "size=32", "epochs=1", "device=cpu"]

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def extract_commands(script):
    """Yield the arguments of each vidprep command in a shell script."""
    # `$shift` is a loop variable in the docs. Substitute a valid value.
    script = script.replace("\\\n", " ").replace("$shift", "0110")
    for line in script.splitlines():
        if match := re.search(r"(?:^\s*|-m )vidprep (?P<arguments>.*)", line):
            yield shlex.split(match["arguments"], comments=True)


def check_commands(script, *, execute):
    """Parse each vidprep command in `script`, and run it if `execute` is true."""
    for arguments in extract_commands(script):
        parsed = parse_arguments(arguments)
        if arguments[0] == "train":
            load_config(parsed.config, parsed.settings)
            arguments += FAST_TRAINING_SETTINGS
        if execute:
            run_cli(*arguments)


def run_with_camera(script, camera):
    """Run a command with a real camera in place of its URL. The camera is stopped once a window has been scored."""
    (arguments,) = extract_commands(re.sub(r"rtsp://\S+", camera.url, script))

    def stop_camera():
        try:
            wait_until(lambda: any(path.stat().st_size for path in Path("watched").glob("*.windows.csv")))
        finally:
            camera.stop()

    with ThreadPoolExecutor(1) as executor:
        stopping = executor.submit(stop_camera)
        output = run_cli(*arguments, "--reconnect", 0, "--out", "watched", expected_status=1)
        stopping.result()
    assert "the connection was lost" in output
    assert "Wrote watched" in output


def write_cut_list_and_videos(path, cut_list):
    """Write a documented cut list, and the videos in its first column."""
    Path(path).write_text(cut_list)
    _header, *rows = cut_list.split()
    video_paths = [f"videos/{row.partition(',')[0]}" for row in rows]
    for video_index, video_path in enumerate(video_paths):
        write_video(video_path, generate_tinted_frames("red", seed=video_index, frames=100), fps=10)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@parametrize_pages
def test_code_blocks_run(page, colour_dataset_directory, request):
    """`python` and `sh run` blocks are run, other `sh` blocks are parsed, and `csv NAME` blocks are written to NAME."""
    shutil.copytree(colour_dataset_directory, "data/demo")
    shutil.copytree(colour_dataset_directory.with_name("source"), "clips")
    write_files({"their-copy.zip": create_zip(read_files("clips"))})
    namespace = {}
    for info_string, code in CODE_BLOCK_PATTERN.findall(page.read_text("utf-8")):
        if info_string == "python":
            exec(compile(code, page.name, "exec"), namespace)
        elif info_string.startswith("csv "):
            write_cut_list_and_videos(info_string.removeprefix("csv "), code)
        elif info_string == "sh camera":
            run_with_camera(code, request.getfixturevalue("camera"))
        elif info_string.startswith("sh"):
            check_commands(code, execute=info_string == "sh run")


@parametrize_pages
def test_relative_links_resolve(page):
    for path, anchor in RELATIVE_LINK_PATTERN.findall(page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in list_anchors(target)


def test_every_recipe_has_a_page():
    assert {page.stem for page in PAGES if page.parent.name == "datasets"} == set(RECIPES)


def test_every_training_setting_is_documented():
    text = (REPOSITORY / "docs/training.md").read_text("utf-8")
    undocumented_settings = [field.name for field in fields(Config) if f"`{field.name}`" not in text]
    assert not undocumented_settings


def test_every_command_has_a_valid_example_in_its_help():
    command_names = re.findall(r"^    (\w+) ", run_cli("--help"), re.MULTILINE)
    assert len(command_names) == 15
    for command_name in command_names:
        _, _, example_section = run_cli(command_name, "--help").partition("example:")
        examples = list(extract_commands(example_section))
        assert examples
        for arguments in examples:
            assert parse_arguments(arguments).run.__name__ == f"run_{command_name}"
