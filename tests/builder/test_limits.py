"""Oversized and malformed input is rejected, within limits on memory and CPU time."""

import bz2
import io
import json
import resource
import shutil
import struct
import subprocess
import tarfile
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from archive_helpers import create_7z, create_tar, create_zip, write_files
from helpers import VIDPREP_COMMAND, draw_numbered_frame, run_cli, write_image, write_video
from http_server import serve_directory

import vidprep
from vidprep.dataset.description import create_file_record, serialize_description

MEMORY_LIMIT_BYTES = 700 << 20
CPU_LIMIT_SECONDS = 20


def set_resource_limits():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_LIMIT_SECONDS, CPU_LIMIT_SECONDS))


def run_failing_build(source):
    """Build `source` under the resource limits, check that the build fails, and return its error message."""
    command = [*VIDPREP_COMMAND, "build", "folder", source]
    result = subprocess.run(command, preexec_fn=set_resource_limits, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("error: ")
    return result.stderr


def test_frames_over_the_pixel_limit_are_rejected():
    frame = draw_numbered_frame(0)
    # The headers declare large dimensions, and the pixel data stays small.
    jpeg = write_image("a.jpg", frame).read_bytes()
    jpeg = jpeg.replace(struct.pack(">HH", 48, 64), struct.pack(">HH", 30_000, 30_000), 1)
    png = bytearray(write_image("a.png", frame).read_bytes())
    png[16:24] = struct.pack(">II", 15_000, 15_000)  # The width and height in the IHDR chunk.
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))  # The checksum of that chunk.
    y4m = b"YUV4MPEG2 W12000 H12000 F25:1 C420\nFRAME\n" + bytes(1000)
    write_files({"jpeg/1.jpg": jpeg, "png/1.png": png, "raw.y4m": y4m}, "source/a")
    write_image("source/a/wide/1.png", np.zeros((1, 70_000, 3), np.uint8))
    _heading, *failures, _advice = run_failing_build("source").splitlines()
    assert len(failures) == 4
    assert all("the limit is 67,108,864 pixels" in failure for failure in failures)


def test_8k_video_is_within_the_pixel_limit():
    write_video("source/a/v.avi", [draw_numbered_frame(frame_index, size=(7680, 4320)) for frame_index in range(2)])
    run_cli("build", "folder", "source")
    assert vidprep.open_dataset("data/folder").read_frames("a/v").shape == (2, 256, 455, 3)


def test_clip_over_the_frame_limit_is_rejected():
    header = b"YUV4MPEG2 W2 H2 F25:1 C420\n"
    frame = b"FRAME\n" + bytes(6)
    write_files({"source/a/v.y4m": header + frame * 1_010_000})
    assert "over 1,000,000 frames" in run_failing_build("source")


def create_tar_bomb():
    member = tarfile.TarInfo("a/v.avi")
    member.size = 1 << 40
    return bz2.compress(member.tobuf(tarfile.GNU_FORMAT) + bytes(1 << 20))


def create_tar_with_trailing_bomb():
    return bz2.compress(create_tar({"a/b": b""})) + bz2.compress(bytes(16 << 20)) * 3000


def create_zip_bomb():
    return create_zip({"a/v.avi": bytes(260 << 20)})


def create_7z_bomb():
    return create_7z({"a/v.avi": bytes(260 << 20)})


def create_nested_bomb():
    """Each archive is within the expansion limit, but their total is not."""
    inner_zip = create_zip({"a/notes.txt": b"", ".hidden": bytes(32 << 20)})
    return create_zip({f"{index}.zip": inner_zip for index in range(100)})


@pytest.mark.parametrize(
    "create_bomb",
    [create_tar_bomb, create_tar_with_trailing_bomb, create_zip_bomb, create_7z_bomb, create_nested_bomb],
    ids=["tar", "tar_trailing_data", "zip", "7z", "nested"],
)
def test_archive_over_the_expansion_limit_is_rejected(create_bomb, libarchive):
    write_files({"bomb": create_bomb()})
    assert "over 500 times its size" in run_failing_build("bomb")


def test_decoders_do_not_request_urls_from_playlists(ffmpeg_program):
    with serve_directory(".") as server:
        url = f"{server.url}/v.ts"
        playlists = {
            "hls.mp4": f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n",
            "concat.avi": f"ffconcat version 1.0\nfile '{url}'\n",
            "dash.mkv": f'<MPD profiles="urn:mpeg:dash:profile:isoff-live:2011"><BaseURL>{url}</BaseURL></MPD>',
        }
        write_files({name: text.encode() for name, text in playlists.items()}, "source/a")
        for decoder in ("av", "decord", "ffmpeg"):
            assert "unreadable (3)" in run_cli("build", "folder", "source", "--decoder", decoder, expected_status=1)
    assert not server.requests


def copy_with_index(dataset_directory, index_bytes):
    """Copy a dataset, replace its index with `index_bytes`, and update the checksums in its description."""
    copy_directory = Path("modified")
    shutil.copytree(dataset_directory, copy_directory, dirs_exist_ok=True)
    index_record = create_file_record("index-{}.npz", index_bytes)
    description = vidprep.open_dataset(dataset_directory).description | {"index": index_record}
    (copy_directory / index_record["path"]).write_bytes(index_bytes)
    (copy_directory / "dataset.json").write_bytes(serialize_description(description))
    return copy_directory


@pytest.mark.parametrize(("field", "value"), [("shard", 9), ("size", 2**63), ("meta_offset", 2**40), ("label", 2)])
def test_index_with_an_out_of_range_field_is_rejected(field, value, dataset_directory):
    index = vidprep.open_dataset(dataset_directory).index
    rows = index.rows.copy()
    rows[field][3] = value
    modified_directory = copy_with_index(dataset_directory, replace(index, rows=rows).to_bytes())
    with pytest.raises(vidprep.VidprepError, match="not a valid index"):
        vidprep.open_dataset(modified_directory)


class CreatesFileWhenUnpickled:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_pickled_index_is_rejected_without_unpickling(dataset_directory):
    buffer = io.BytesIO()
    np.savez(buffer, rows=np.array([CreatesFileWhenUnpickled()]))
    with pytest.raises(vidprep.VidprepError, match="allow_pickle"):
        vidprep.open_dataset(copy_with_index(dataset_directory, buffer.getvalue()))
    assert not Path("unpickled").exists()


def test_compressed_index_is_rejected(dataset_directory):
    compressed_index = create_zip({"rows.npy": bytes(1 << 20)}, zipfile.ZIP_DEFLATED)
    with pytest.raises(vidprep.VidprepError, match="compressed"):
        vidprep.open_dataset(copy_with_index(dataset_directory, compressed_index))


@pytest.mark.parametrize(
    ("field", "value"), [("shards", [3]), ("classes", "ab"), ("default_protocol", "none"), ("index", {})]
)
def test_description_with_an_invalid_field_is_rejected(field, value, dataset_directory):
    description = json.loads((dataset_directory / "dataset.json").read_text())
    del description["checksum"]
    description[field] = value
    write_files({"out/dataset.json": serialize_description(description)})
    assert "wrong type" in run_cli("info", "out", expected_status=1)
