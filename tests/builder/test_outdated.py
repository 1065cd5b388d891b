"""Building again on a dataset from vidprep 0.2.0, which stored wrong frames for some videos."""

from pathlib import Path

from archive_helpers import read_files, write_files
from helpers import build_folder_dataset, draw_numbered_frame, hash_files, read_numbers, write_clip, write_video

import vidprep
from vidprep.builder import settings
from vidprep.builder.encode_queue import EncodeQueue
from vidprep.dataset.jpeg_markers import parse_header


def build_as_version_0_2(monkeypatch, misread_video, wrong_video):
    """`misread_video` gets the frames of `wrong_video`, under its own hash."""
    submit = EncodeQueue.submit

    def submit_wrong_video(queue, source, digest, clips, **options):
        submit(queue, wrong_video if source == misread_video else source, digest, clips, spool_file=None)

    with monkeypatch.context() as patch:
        patch.setattr(settings, "__version__", "0.2.0")
        patch.setattr(EncodeQueue, "submit", submit_wrong_video)
        return build_folder_dataset("source")


def test_wrong_clips_are_named_and_replaced_once_and_keep_their_split(source_directory, dataset_directory, monkeypatch):
    write_files(read_files(source_directory), "source")
    old_dataset = build_as_version_0_2(monkeypatch, Path("source/cats/v0.avi"), write_clip("wrong.avi", 77))
    old_splits = old_dataset.splits()
    assert read_numbers(old_dataset.read_frames("cats/v0"))[1] == [77] * 10

    dataset = vidprep.build_dataset("folder", "source", output_directory="out")
    assert dataset.build_report.replaced_clip_ids == ["cats/v0"]
    assert dataset.splits() == old_splits
    assert hash_files("out") == hash_files(dataset_directory)
    assert vidprep.build_dataset("folder", "source", output_directory="out").build_report.encoded_clip_count == 0


def test_wide_clips_gain_restart_markers_and_only_wrong_ones_are_named(monkeypatch):
    def write_wide_clip(path, number):
        return write_video(path, [draw_numbered_frame(frame_index, number, (224, 128)) for frame_index in range(10)])

    def has_markers(dataset):
        return {parse_header(dataset.read_jpegs(row, [0])[0]).has_independent_mcus for row in range(len(dataset))}

    write_wide_clip("source/train/a/v0.avi", 0)
    write_wide_clip("source/train/a/v1.avi", 1)
    # The workers import this at start-up, and then write no markers, like 0.2.0.
    patch_source = b"from vidprep.media import jpeg_encoder\njpeg_encoder.needs_restart_markers = lambda *_: False"
    write_files({"sitecustomize.py": patch_source}, "patch")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(Path("patch").absolute())
        old_dataset = build_as_version_0_2(patch, Path("source/train/a/v0.avi"), write_wide_clip("wrong.avi", 77))
    assert has_markers(old_dataset) == {False}

    write_wide_clip("source/train/a/v2.avi", 2)
    dataset = vidprep.build_dataset("folder", "source", output_directory="out", workers=1)
    assert dataset.build_report.replaced_clip_ids == ["train/a/v0"]
    assert has_markers(dataset) == {True}
    assert [read_numbers(dataset.read_frames(clip.id))[1][0] for clip in dataset.clips()] == [0, 1, 2]
