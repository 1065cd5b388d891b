"""A stateful property test: edits to the sources and their list, builds, splits, interruptions and damage."""

import itertools
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
from helpers import write_clip
from hypothesis import HealthCheck, Phase, settings
from hypothesis import seed as use_seed
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

import vidprep
from vidprep.builder.workspace import Workspace
from vidprep.dataset import get_sample_key

CLASSES = ("a", "b")
selectors = st.integers(0, 99)


def select(items, selector):
    items = sorted(items)
    return items[selector % len(items)]


class DatasetEdits(RuleBasedStateMachine):
    """No clip is lost unless `overwrite` is given, none changes its split, and the dataset opens unless damaged."""

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp(dir="."))
        self.source, self.output = self.root / "source", self.root / "out"
        self.name_counter = itertools.count()
        self.removed_videos = []
        # By (protocol, content).
        self.first_splits = {}
        self.stored_contents = set()
        self.is_damaged = False
        # Whether builds read a list, which has a row for each video in a class directory.
        self.has_list = False
        # By file name, the label that the list gives in place of the directory's name. None omits the row.
        self.edited_labels = {}

    def get_labels(self):
        labels = {
            f"{path.parent.name}/{path.stem}": self.edited_labels.get(path.name, path.parent.name)
            for path in self.list_videos()
        }
        return {clip_id: label for clip_id, label in labels.items() if label is not None}

    def run_build(self, overwrite):
        options = {}
        if self.has_list:
            rows = [f"{clip_id},{label},{clip_id[-1]}\n" for clip_id, label in self.get_labels().items()]
            (self.root / "list.csv").write_text("".join(["video,label,note\n", *rows]))
            options = {"annotations": self.root / "list.csv", "classes": CLASSES}
        return vidprep.build_dataset(
            "folder", self.source, output_directory=self.output, overwrite=overwrite, workers=1, **options
        )

    def list_videos(self):
        return list(self.source.glob("*/*.avi"))

    def create_path(self, selector):
        return self.source / select(CLASSES, selector) / f"{next(self.name_counter)}.avi"

    @initialize()
    def build_first_dataset(self):
        for selector in range(10):
            self.add_clip(selector)
        self.build(overwrite=False)
        vidprep.split_dataset(self.output, folds=3, name="fold")
        self.check_dataset(may_lose_clips=False)

    @rule(selector=selectors)
    def add_clip(self, selector):
        path = self.create_path(selector)
        write_clip(path, int(path.stem), frames=3)

    @precondition(lambda self: len(self.list_videos()) > 4)
    @rule(selector=selectors)
    def remove_clip(self, selector):
        video = select(self.list_videos(), selector)
        self.removed_videos.append(video.rename(self.root / video.name))
        self.build(overwrite=selector % 3 > 0)

    @precondition(lambda self: self.removed_videos)
    @rule(selector=selectors)
    def restore_clip(self, selector):
        self.removed_videos.pop().rename(self.create_path(selector))

    @rule(selector=selectors, class_selector=selectors)
    def rename_or_relabel_clip(self, selector, class_selector):
        select(self.list_videos(), selector).rename(self.create_path(class_selector))

    @rule(selector=selectors, label=st.sampled_from([*CLASSES, "", None]), overwrite=st.booleans())
    def edit_list(self, selector, label, overwrite):
        self.has_list = True
        self.edited_labels[select(self.list_videos(), selector).name] = label
        self.build(overwrite)

    @rule(overwrite=st.booleans())
    def build(self, overwrite):
        try:
            dataset = self.run_build(overwrite)
        except vidprep.UsageError as error:
            assert not overwrite
            assert "Add --overwrite" in str(error)
        else:
            class_names = dict(enumerate(dataset.classes)) | {-1: ""}
            assert {clip.id: class_names[clip.label] for clip in dataset.clips()} == self.get_labels()
            new_contents = {clip.content for clip in dataset.clips()} - self.stored_contents
            assert self.is_damaged or dataset.build_report.encoded_clip_count <= len(new_contents)
            self.is_damaged = False
        self.check_dataset(may_lose_clips=overwrite)

    @precondition(lambda self: not self.is_damaged)
    @rule()
    def interrupt_build_before_its_commit(self):
        write_output_file = Workspace.write_output_file

        def stop_at_description(workspace, path, data):
            if path == "dataset.json":
                raise KeyboardInterrupt
            write_output_file(workspace, path, data)

        with mock.patch.object(Workspace, "write_output_file", stop_at_description), pytest.raises(KeyboardInterrupt):
            self.run_build(overwrite=True)
        self.check_dataset(may_lose_clips=False)

    @precondition(lambda self: not self.is_damaged)
    @rule(seed=st.integers(0, 3))
    def add_holdout(self, seed):
        with suppress(vidprep.UsageError):  # The name is taken.
            vidprep.split_dataset(self.output, test=0.25, seed=seed)
        self.check_dataset(may_lose_clips=False)

    @precondition(lambda self: not self.is_damaged and not (self.output / ".vidprep-build").exists())
    @rule(pattern=st.sampled_from(["index-*", "shards/*", "manifests/*"]), selector=selectors)
    def damage_file(self, pattern, selector):
        path = select(self.output.glob(pattern), selector)
        path.write_bytes(path.read_bytes()[:50])
        self.is_damaged = True

    def read_shard_labels(self, dataset):
        labels = {}
        for shard in dataset.description["shards"]:
            with tarfile.open(self.output / shard["path"]) as archive:
                members = [member for member in archive if member.name.endswith(".cls")]
                labels |= {Path(member.name).stem: int(archive.extractfile(member).read()) for member in members}
        return labels

    def check_dataset(self, may_lose_clips):
        if self.is_damaged:
            return
        dataset = vidprep.open_dataset(self.output)
        vidprep.verify_dataset(dataset)
        content_by_id = {clip.id: clip.content for clip in dataset.clips()}
        assert may_lose_clips or self.stored_contents <= set(content_by_id.values())
        self.stored_contents = set(content_by_id.values())
        assert self.read_shard_labels(dataset) == {get_sample_key(clip.id): clip.label for clip in dataset.clips()}
        for protocol in dataset.protocols:
            splits = dataset.splits(protocol)
            assert splits.keys() == {clip.id for clip in dataset.clips() if clip.label != -1}
            for clip_id, split in splits.items():
                assert self.first_splits.setdefault((protocol, content_by_id[clip_id]), split) == split


def test_no_sequence_of_edits_loses_or_moves_a_clip(seed, request):
    example_count = 20 if request.config.getoption("seeds") > 1 else 3
    options = settings(
        max_examples=example_count,
        stateful_step_count=12,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(use_seed(seed)(DatasetEdits), settings=options)
