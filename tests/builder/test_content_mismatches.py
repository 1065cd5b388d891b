"""Clips with equal ids and other source files are not the same data."""

import shutil

from archive_helpers import read_files, write_files
from helpers import build_folder_dataset, run_cli, write_clip

import vidprep


def test_build_and_verify_report_a_manifest_of_other_content(source_directory, dataset_directory):
    write_files(read_files(source_directory), "source")
    write_clip("source/cats/v1.avi", 99)
    manifest_path = dataset_directory / "manifests/default.csv"
    expected_message = "the content of 1 clips, such as cats/v1, differs"
    assert expected_message in run_cli("build", "folder", "source", "--manifest", manifest_path, "--out", "out")
    fingerprints = {
        data.description["protocols"]["default"]["fingerprint"]
        for data in (build_folder_dataset("source"), vidprep.open_dataset(dataset_directory))
    }
    assert len(fingerprints) == 1
    assert expected_message in run_cli("verify", "out")

    shutil.copytree(dataset_directory, "mine")
    assert vidprep.verify_dataset("mine").messages == ()
    shutil.copy("out/manifests/default.csv", "mine/manifests")
    assert expected_message in run_cli("verify", "mine")

    build_folder_dataset(source_directory, "--overwrite")
    assert vidprep.verify_dataset("out").messages == ()
