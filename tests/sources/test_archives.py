"""Every archive format gives the same dataset as the unpacked directory, or an error that names the cause."""

import io
import locale
import os
import random
import subprocess
import zipfile
from pathlib import Path

import pytest
from archive_helpers import (
    ARCHIVE_WRITERS,
    RAR_SOLID,
    create_7z,
    create_rar,
    create_rar_volumes,
    create_tar,
    create_zip,
    read_files,
    split_into_parts,
    write_files,
)
from helpers import (
    VIDPREP_COMMAND,
    build_folder_dataset,
    draw_numbered_frame,
    hash_files,
    list_clip_ids,
    read_numbers,
    run_cli,
    write_clip,
    write_image,
)

from vidprep.sources.archives import read_archive
from vidprep.sources.parts import group_parts

# The archive format and the part names of each naming scheme for multipart archives.
NAMING_SCHEMES = {
    "7z": ("7z", ["x.7z.001", "x.7z.002", "x.7z.003"]),
    "zip": ("zip", ["x.zip.001", "x.zip.002", "x.zip.003"]),
    "alphabetic_suffix": ("tar.gz", ["x.tar.gz.aa", "x.tar.gz.ab", "x.tar.gz.ac"]),
    "no_extension": ("tar.gz", ["x-v1-00", "x-v1-01", "x-v1-02"]),
    "tar": ("tar", ["x.tar.part1", "x.tar.part2", "x.tar.part3"]),
    "rar": ("rar", ["x.part1.rar", "x.part2.rar", "x.part3.rar"]),
    "legacy_rar": ("rar", ["x.rar", "x.r00", "x.r01"]),
}

pytestmark = pytest.mark.usefixtures("libarchive")


def create_multipart_archive(naming_scheme, files):
    """Return a mapping from each part's name to its bytes."""
    archive_format, part_names = NAMING_SCHEMES[naming_scheme]
    if archive_format == "rar":
        parts = create_rar_volumes(files, len(part_names))
    else:
        parts = split_into_parts(ARCHIVE_WRITERS[archive_format](files), len(part_names))
    return dict(zip(part_names, parts, strict=True))


def shuffle_files(files, seed):
    items = list(files.items())
    random.Random(seed).shuffle(items)
    return dict(items)


@pytest.mark.parametrize("archive_format", ARCHIVE_WRITERS)
def test_shuffled_archive_gives_the_same_dataset_as_the_directory(archive_format, source_directory, dataset_directory):
    files = shuffle_files(read_files(source_directory, prefix="mirror/My Data/"), seed=0)
    archive_name = f"download.{archive_format}"
    write_files({archive_name: ARCHIVE_WRITERS[archive_format](files)})
    build_folder_dataset(archive_name, "--workers", 3)
    assert hash_files("out") == hash_files(dataset_directory)


@pytest.mark.parametrize(("archive_name", "archive_format"), [("really-a-zip.rar", "zip"), ("download", "tar.gz")])
def test_archive_format_is_detected_from_content(archive_name, archive_format, source_directory, dataset_directory):
    write_files({archive_name: ARCHIVE_WRITERS[archive_format](read_files(source_directory))})
    assert hash_files(build_folder_dataset(archive_name).path) == hash_files(dataset_directory)


@pytest.mark.parametrize("naming_scheme", NAMING_SCHEMES)
def test_multipart_archive_is_read_from_one_part_all_parts_or_their_directory(
    naming_scheme, source_directory, dataset_directory
):
    parts = create_multipart_archive(naming_scheme, read_files(source_directory))
    write_files(parts, "parts")
    part_paths = [f"parts/{name}" for name in parts]
    sources_by_output = {"from-second-part": [part_paths[1]], "from-all-parts": part_paths, "from-directory": ["parts"]}
    for output_directory, sources in sources_by_output.items():
        run_cli("build", "folder", *sources, "--out", output_directory)
        assert hash_files(output_directory) == hash_files(dataset_directory)


@pytest.mark.parametrize("missing_index", [1, 2], ids=["middle", "last"])
@pytest.mark.parametrize("naming_scheme", NAMING_SCHEMES)
def test_missing_part_is_reported_by_name(naming_scheme, missing_index, source_directory):
    parts = create_multipart_archive(naming_scheme, read_files(source_directory))
    part_names = list(parts)
    missing_name = part_names[missing_index]
    del parts[missing_name]
    write_files(parts)
    assert f"{missing_name} is missing" in run_cli(
        "build", "folder", part_names[0], "--allow-missing", expected_status=1
    )
    assert not Path("data/folder/dataset.json").exists()


def test_missing_first_part_is_reported_by_name(source_directory):
    parts = create_multipart_archive("7z", read_files(source_directory))
    del parts["x.7z.001"]
    write_files(parts)
    assert "x.7z.001 is missing" in run_cli("build", "folder", "x.7z.002", expected_status=1)


def test_spanned_zip_is_read_and_requires_its_last_part(source_directory, dataset_directory):
    spanning_signature = b"PK\x07\x08"
    parts = split_into_parts(spanning_signature + create_zip(read_files(source_directory)), 3)
    write_files(dict(zip(["x.z01", "x.z02", "x.zip"], parts, strict=True)))
    assert hash_files(build_folder_dataset("x.zip").path) == hash_files(dataset_directory)
    os.remove("x.zip")
    assert "x.zip is missing" in run_cli("build", "folder", "x.z02", expected_status=1)


def test_numbered_videos_are_not_grouped_as_parts():
    for clip_number in (1, 2):
        write_clip(f"source/cats/take-0{clip_number}", clip_number, format="avi")
    assert list_clip_ids(build_folder_dataset("source")) == ["cats/take-01", "cats/take-02"]


def test_numbered_copy_of_an_archive_is_not_grouped_with_it():
    groups = group_parts(["a.zip", "a.zip.1", "b.avi"])
    assert [group.names for group in groups if group.is_archive_by_name] == [("a.zip",)]


def test_archives_nested_in_a_rar_are_read(source_directory, dataset_directory):
    inner_archives = {
        "cats.rar": create_rar(read_files(source_directory / "cats", prefix="cats/")),
        "dogs.zip": create_zip(read_files(source_directory / "dogs")),
    }
    write_files({"classes.rar": create_rar(inner_archives)})
    assert hash_files(build_folder_dataset("classes.rar").path) == hash_files(dataset_directory)


def test_multipart_archive_nested_in_a_zip_is_read(source_directory, dataset_directory):
    write_files({"all.zip": create_zip(create_multipart_archive("7z", read_files(source_directory)))})
    assert hash_files(build_folder_dataset("all.zip").path) == hash_files(dataset_directory)


def test_archive_over_the_nesting_limit_is_rejected(source_directory):
    archive = create_zip(read_files(source_directory))
    for _ in range(4):
        archive = create_zip({"inner.zip": archive})
    write_files({"deep.zip": archive})
    assert "nested in 4" in run_cli("build", "folder", "deep.zip", expected_status=1)


def test_unusual_file_names_are_preserved():
    paths = ["a/a.v2.avi", "a/same.avi", "b/same.avi", f"a/{'é' * 150}.avi", "b/-rf.avi", 'b/x,"y"\n;z.avi']
    files = {path: write_clip("v.avi", clip_number).read_bytes() for clip_number, path in enumerate(paths)}
    write_files({"x.zip": create_zip(files)})
    dataset = build_folder_dataset("x.zip")
    assert list_clip_ids(dataset, protocol="default") == sorted(path.removesuffix(".avi") for path in paths)
    for clip_number, path in enumerate(paths):
        clip_id = path.removesuffix(".avi")
        _, clip_numbers = read_numbers(dataset.read_frames(clip_id))
        assert set(clip_numbers) == {clip_number}
        with dataset.open_clip(dataset.index.find_row(clip_id)) as stored_clip:
            assert stored_clip.read_metadata()["name"] == Path(path).name


@pytest.mark.parametrize("archive_format", ["zip", "tar", "7z"])
def test_clip_ids_are_independent_of_locale_and_unicode_normalization(archive_format):
    archive_name = f"x.{archive_format}"
    files = {"打架/cafe\u0301.avi": write_clip("v.avi", 0).read_bytes()}
    write_files({archive_name: ARCHIVE_WRITERS[archive_format](files)})
    ascii_environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run(
        [*VIDPREP_COMMAND, "build", "folder", archive_name, "--out", "out"], env=ascii_environment, check=True
    )
    assert list_clip_ids(build_folder_dataset(archive_name)) == ["打架/caf\u00e9"]


def test_reading_a_7z_leaves_the_locale_of_the_process_unchanged(libarchive):
    original_locale = locale.setlocale(locale.LC_CTYPE)
    archive = io.BufferedReader(io.BytesIO(create_7z({"打架.avi": b"video"})))
    locale.setlocale(locale.LC_CTYPE, "C")
    try:
        entries = [(name.decode(), locale.setlocale(locale.LC_CTYPE)) for name, _ in read_archive(archive, int)]
    finally:
        locale.setlocale(locale.LC_CTYPE, original_locale)
    assert entries == [("打架.avi", "C")]


def test_zip_names_with_unflagged_utf8_or_backslashes_are_decoded():
    """macOS writes UTF-8 names without the UTF-8 flag, and PowerShell writes backslashes as separators."""
    video = write_clip("v.avi", 0).read_bytes()
    archive = create_zip({"cats/@@.avi": video, "dogs\\b.avi": video}, zipfile.ZIP_STORED)
    # zipfile sets the flag for a non-ASCII name, so replace an ASCII placeholder of the same length in bytes.
    write_files({"x.zip": archive.replace(b"cats/@@.avi", "cats/é.avi".encode())})
    assert list_clip_ids(build_folder_dataset("x.zip")) == ["cats/é", "dogs/b"]


def test_absolute_and_parent_member_paths_create_no_file_outside_the_output(tmp_path):
    video = write_clip("v.avi", 0).read_bytes()
    write_files({"x.tar": create_tar({"../../cats/up.avi": video, "/cats/root.avi": video})}, "nested/directory")
    original_paths = set(hash_files(tmp_path))
    assert list_clip_ids(build_folder_dataset("nested/directory/x.tar")) == ["cats/root", "cats/up"]
    assert {path for path in hash_files(tmp_path) if not path.startswith("out/")} == original_paths


def test_frames_from_a_shuffled_tar_are_in_natural_order():
    expected_frame_numbers = list(range(1, 13))
    for clip_number in (0, 1):
        for frame_number in expected_frame_numbers:
            image = draw_numbered_frame(frame_number, clip_number)
            write_image(f"source/cats/c{clip_number}/{frame_number}.jpg", image)
    write_files({"x.tar": create_tar(shuffle_files(read_files("source"), seed=1))})
    dataset = build_folder_dataset("x.tar")
    for clip_number in (0, 1):
        frames = dataset.read_frames(f"cats/c{clip_number}")
        assert read_numbers(frames) == [expected_frame_numbers, [clip_number] * 12]
    assert hash_files("out") == hash_files(build_folder_dataset("source", output_directory="from-directory").path)


def test_html_file_with_an_archive_extension_is_reported(source_directory):
    write_files(read_files(source_directory) | {"more.rar": b"<!DOCTYPE html><html>Not found</html>"}, "source")
    assert "more.rar: it is a web page" in run_cli("build", "folder", "source/more.rar", expected_status=1)
    assert "more.rar: it is a web page" in run_cli("build", "folder", "source", expected_status=1)
    dataset = build_folder_dataset("source", "--allow-missing")
    assert dataset.description["left_out"][0]["name"] == "more.rar"


@pytest.mark.parametrize("archive_format", ARCHIVE_WRITERS)
def test_truncated_archive_is_rejected(archive_format, source_directory):
    archive_name = f"x.{archive_format}"
    archive = ARCHIVE_WRITERS[archive_format](read_files(source_directory))
    write_files({archive_name: archive[: len(archive) // 2]})
    assert f"Cannot read {archive_name}" in run_cli(
        "build", "folder", archive_name, "--allow-missing", expected_status=1
    )


def test_tar_truncated_at_a_member_boundary_is_rejected(source_directory):
    archive = create_tar(read_files(source_directory))
    header_offset = archive.index(b"dogs/v6.avi")
    write_files({"x.tar": archive[:header_offset]})
    assert "Cannot read x.tar" in run_cli("build", "folder", "x.tar", "--allow-missing", expected_status=1)


def test_gzip_checksum_mismatch_is_rejected(source_directory):
    archive = bytearray(create_tar(read_files(source_directory), "gz"))
    archive[-6] ^= 1  # A gzip stream ends with a 4-byte CRC and a 4-byte size.
    write_files({"x.tgz": archive})
    assert "CRC" in run_cli("build", "folder", "x.tgz", "--allow-missing", expected_status=1)


def test_corrupt_zip_member_fails_only_its_own_clip(source_directory):
    archive = bytearray(create_zip(read_files(source_directory), zipfile.ZIP_STORED))
    archive[archive.index(b"cats/v2.avi") + 3000] ^= 1
    write_files({"x.zip": archive})
    assert "cats/v2: v2.avi is unreadable: Bad CRC" in run_cli("build", "folder", "x.zip", expected_status=1)
    assert len(build_folder_dataset("x.zip", "--allow-missing")) == 11


@pytest.mark.parametrize("method", [pytest.param(9, id="Deflate64"), pytest.param(98, id="PPMd")])
def test_zip_with_an_unsupported_method_suggests_unpacking(method, source_directory):
    archive = bytearray(create_zip(read_files(source_directory), zipfile.ZIP_STORED))
    method_offset = archive.index(b"PK\x01\x02") + 10  # In the first entry of the central directory.
    archive[method_offset] = method
    write_files({"x.zip": archive})
    assert "compression method. Unpack it with" in run_cli("build", "folder", "x.zip", expected_status=1)


def test_encrypted_7z_error_suggests_unpacking_with_7z(source_directory):
    write_files({"encrypted.7z": create_7z(read_files(source_directory), password="x")})
    assert "needs a password. Unpack it with `7z x`" in run_cli("build", "folder", "encrypted.7z", expected_status=1)


def test_solid_rar_error_suggests_unpacking_with_unrar(source_directory):
    (archive,) = create_rar_volumes(read_files(source_directory), file_flags=RAR_SOLID)
    write_files({"solid.rar": archive})
    assert "`unrar x`" in run_cli("build", "folder", "solid.rar", expected_status=1)
