"""Surveillance Camera Fight."""

from archive_helpers import create_zip, write_files
from helpers import run_cli, write_clip

import vidprep
from vidprep.manifests import RECIPES, Found, Options, compute_fingerprint
from vidprep.manifests.lists import read_pinned_column
from vidprep.manifests.protocols import find_leaking_clips

EXPECTED_FINGERPRINTS = {
    "fold1": "c34a782d1e2bb66b",
    "fold2": "ec22ab65ce59eaab",
    "fold3": "207ca570f15d5e89",
    "fold4": "d5c70a2ef23bcb12",
    "fold5": "7f1f6d6e3cc2ed45",
    "random1": "f3a13584e5534807",
    "random2": "1ca5ef393ded6f36",
    "random3": "dd36d9d5eb5c866c",
    "random4": "803c457360bf20d1",
    "random5": "7b54116dd8c9de70",
}


def test_scfd_folds_are_pinned_and_only_the_random_folds_divide_a_source():
    groups = read_pinned_column("scfd", "group")
    listing = RECIPES["scfd"].describe([Found(("source",), clip_id, ".mp4") for clip_id in groups], Options())
    classes = {entry.id: entry.class_name for entry in listing.entries.values()}
    assert not listing.problems
    assert len(set(groups.values())) == 46
    assert list(listing.protocols) == list(EXPECTED_FINGERPRINTS)
    for name, splits in listing.protocols.items():
        rows = [(clip_id, classes[clip_id], split) for clip_id, split in splits.items()]
        assert compute_fingerprint(rows) == EXPECTED_FINGERPRINTS[name]
        assert bool(find_leaking_clips(splits, groups)) == name.startswith("random")


def test_a_partial_scfd_zip_builds_with_its_sources_as_groups():
    names = ["fight/fi001.mp4", "fight/FI005.mp4", "noFight/nofi001.mp4"]
    files = {f"master/{name}": write_clip("v.mp4", number, 2).read_bytes() for number, name in enumerate(names)}
    write_files({"downloads/fight-detection-surv-dataset-master.zip": create_zip(files)})
    assert "Absent or unreadable (297)" in run_cli("build", "scfd", expected_status=1)
    run_cli("build", "scfd", "--allow-missing")
    clips = vidprep.open_dataset("data/scfd").clips()
    assert {clip.id: (clip.label, clip.group) for clip in clips} == {
        "fi001": (1, "fi001"),
        "fi005": (1, "fi005"),
        "nofi001": (0, "fi001"),
    }
