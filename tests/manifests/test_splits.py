"""Drawing splits, and reading and writing manifests."""

import csv
import io
import random
from collections import Counter

import pytest

from vidprep import VidprepError
from vidprep.manifests.groups import merge_groups
from vidprep.manifests.manifest import compute_fingerprint
from vidprep.manifests.recipe import RandomSplit
from vidprep.manifests.splits import draw_splits
from vidprep.manifests.tables import read_table, write_table

SHARES = {"train": 8, "val": 1, "test": 1}


def generate_clips(seed, clip_count=1000, link_count=60):
    rng = random.Random(seed)
    labels = {f"clip{number}": number % 2 for number in range(clip_count)}
    return labels, merge_groups(labels, [rng.sample(sorted(labels), rng.randint(2, 4)) for _ in range(link_count)])


@pytest.mark.parametrize("seed", range(10))
def test_a_draw_has_exact_shares_and_whole_groups_in_any_order(seed):
    labels, groups = generate_clips(seed)
    splits = draw_splits(RandomSplit(SHARES), labels, groups, {})
    assert Counter((split, labels[clip_id]) for clip_id, split in splits.items()) == {
        (split, label): 50 * share for split, share in SHARES.items() for label in (0, 1)
    }
    assert all(splits[clip_id] == splits[group] for clip_id, group in groups.items())
    assert draw_splits(RandomSplit(SHARES), dict(reversed(labels.items())), groups, {}) == splits
    assert draw_splits(RandomSplit(SHARES, seed=1), labels, groups, {}) != splits


def test_a_draw_is_stable_across_versions():
    labels, groups = generate_clips(0, clip_count=20, link_count=0)
    splits = draw_splits(RandomSplit(SHARES), labels, groups, {})
    assert sorted(clip_id for clip_id in splits if splits[clip_id] == "test") == ["clip3", "clip8"]


def test_fixed_splits_are_kept_and_a_clip_that_would_link_two_splits_gets_none():
    labels = dict.fromkeys(["a", "b", "c", "follower", "link", "new"], 0)
    groups = merge_groups(labels, [["a", "link"], ["link", "b"], ["c", "follower"]])
    fixed = {"a": "train", "b": "test", "c": "val"}
    assert draw_splits(RandomSplit(SHARES), labels, groups, fixed) == fixed | {"follower": "val", "new": "train"}


def test_a_fingerprint_depends_on_membership_and_labels_only():
    rows = [("a", "cat", "train"), ("b", "dog", "test")]
    changed_tables = [[("a", "cat", "test"), rows[1]], [("a", "dog", "train"), rows[1]], rows[:1]]
    assert compute_fingerprint(reversed(rows)) == compute_fingerprint(rows)
    assert compute_fingerprint(rows) not in map(compute_fingerprint, changed_tables)


def test_formula_like_cells_are_escaped_and_round_trip():
    names = ["=1+1", "+a", "-a", "@a", "\ta", "'a", "'=a", "a;=1", 'a,"b"', "a\nb", "a\rb", " a", "a ", "é"]
    data = write_table(["id", "n"], [(name, -1) for name in names])
    for delimiter in ",;":
        cells = [
            cell for row in csv.reader(io.StringIO(data.decode(), newline=""), delimiter=delimiter) for cell in row
        ]
        assert not [cell for cell in cells if cell.startswith(("=", "+", "@", "\t", "-a"))]
    assert [(row["id"], row["n"]) for _, row in read_table(data, "x", ["id"])] == [(name, "-1") for name in names]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffid,split\r\na,train\r\n",
        "ID;Split\na;train",
        "split\tid\ntrain\ta\n",
        "My splits,\n\nid, split\n,\na, train\n\n",
        '"id","split",""\r"a","train",""\r',
    ],
)
def test_spreadsheet_dialects_of_a_table_are_read(text):
    assert [(row["id"], row["split"]) for _, row in read_table(text.encode(), "x", ["id", "split"])] == [("a", "train")]


@pytest.mark.parametrize(
    ("data", "cause"),
    [("id,split".encode("utf-16"), "UTF-8"), (b"a,train\n", "header"), (b"id,split\na,b,train\n", "line 2")],
)
def test_an_unreadable_table_is_reported_with_the_cause(data, cause):
    with pytest.raises(VidprepError, match=cause):
        list(read_table(data, "x", ["id", "split"]))
