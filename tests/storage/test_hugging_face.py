"""Reading an hf:// URL with huggingface_hub's own file system, from a server on loopback."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from archive_helpers import write_files
from http_server import serve_directory

import vidprep

URL = "hf://datasets/owner/clips"
API_PATH = "/api/datasets/owner/clips"


@pytest.fixture
def hub(dataset_directory):
    """A server with the responses that the Hub gives for a repository that holds the dataset."""
    shutil.copytree(dataset_directory, "site/datasets/owner/clips/resolve/main")
    response_by_path = {API_PATH: {"id": "owner/clips"}}
    for directory in (dataset_directory, dataset_directory / "shards"):
        tree_path = Path(API_PATH, "tree/main", directory.relative_to(dataset_directory)).as_posix()
        response_by_path[tree_path] = [
            {
                "type": "file" if path.is_file() else "directory",
                "path": path.relative_to(dataset_directory).as_posix(),
                "size": path.stat().st_size,
                "oid": "0",
            }
            for path in directory.iterdir()
        ]

    def select_response(path):
        if path not in response_by_path:
            return None
        write_files({"response.json": json.dumps(response_by_path[path]).encode()})
        return Path("response.json")

    with serve_directory("site", fault=select_response) as server:
        yield server


def open_from_hub(hub):
    return vidprep.open_dataset(URL, storage_options={"endpoint": hub.url, "token": False})


def test_only_the_bytes_of_the_clip_are_requested(hub, dataset_directory):
    local, remote = vidprep.open_dataset(dataset_directory), open_from_hub(hub)
    for row, clip in enumerate(local.clips()):
        hub.requests.clear()
        assert np.array_equal(remote.read_frames(clip.id), local.read_frames(clip.id))
        extent = local.index.get_row(row)
        ranges = [request.headers["range"] for request in hub.requests if request.path.endswith(".tar")]
        assert ranges == [f"bytes={extent.meta_offset}-{extent.offset + extent.size - 1}"]


def test_refusal_is_reported_and_not_retried(hub):
    dataset = open_from_hub(hub)
    select_response = hub.fault
    hub.fault = lambda path: 403 if path.endswith(".tar") else select_response(path)
    with pytest.raises(vidprep.NetworkError, match=r"access was refused.*status 403"):
        dataset.read_frames("cats/v0")
    assert sum(request.path.endswith(".tar") for request in hub.requests) == 1
