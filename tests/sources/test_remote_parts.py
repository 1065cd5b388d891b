"""The parts of an archive, on HTTP servers that do not answer 404 for an absent name."""

from pathlib import Path

import pytest
from archive_helpers import create_zip, split_into_parts, write_files
from http_server import serve_directory

from vidprep.errors import VidprepError
from vidprep.sources import SourceWalker
from vidprep.storage import open_location

FILES = {"a.txt": b"first", "b.txt": b"second"}
PART_NAMES = ["clips.zip.001", "clips.zip.002", "clips.zip.003"]


@pytest.fixture
def server():
    archive = create_zip(FILES)
    parts = dict(zip(PART_NAMES, split_into_parts(archive, 3), strict=True))
    write_files(parts | {"whole.zip": archive, "error.json": b'{"error": "not found"}'}, "site")
    with serve_directory("site") as running_server:
        yield running_server


def answer_absent_names_with(server, response):
    server.fault = lambda path: None if Path(f"site{path}").is_file() else response


def read_sources(server, *names):
    files = {}

    def read_file(file):
        files[file.name] = b"".join(file.read_chunks())

    SourceWalker(read_file, Path()).walk([open_location(f"{server.url}/{name}") for name in names])
    return files


def test_parts_are_found_if_absent_names_get_403(server):
    answer_absent_names_with(server, 403)
    assert read_sources(server, PART_NAMES[1]) == FILES


def test_parts_must_be_listed_if_absent_names_get_200(server):
    answer_absent_names_with(server, Path("site/error.json"))
    assert read_sources(server, "whole.zip") == FILES
    for name in PART_NAMES[:2]:
        with pytest.raises(VidprepError, match="give the URL of each one as a source"):
            read_sources(server, name)
    assert read_sources(server, *PART_NAMES) == FILES


def test_each_listed_part_is_requested_with_its_own_signature(server):
    def check_signature(path):
        return None if server.requests[-1].path == f"{path}?signature={path[-3:]}" else 403

    server.fault = check_signature
    signed_names = [f"{name}?signature={name[-3:]}" for name in PART_NAMES]
    with pytest.raises(VidprepError, match=r"clips\.zip\.002 is missing.*give the URL of each one"):
        read_sources(server, signed_names[0])
    assert read_sources(server, *signed_names) == FILES


def test_urls_that_differ_only_in_their_query_are_different_sources(server):
    write_files({"1.zip": create_zip({"a.txt": b"first"}), "2.zip": create_zip({"b.txt": b"second"})})
    server.fault = lambda path: Path(f"{server.requests[-1].path[-1]}.zip")
    assert read_sources(server, "download?id=1", "download?id=2") == FILES
