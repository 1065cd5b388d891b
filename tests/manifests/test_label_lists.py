"""Lists that give labels to whole videos. The recipe is called directly, so nothing is encoded."""

import pytest

from vidprep.errors import UsageError
from vidprep.manifests import RECIPES, Found, Options, read_class_list

VIDEOS = [
    Found(("source", "day 1"), "gate 2", ".mp4"),
    Found(("source", "day 1"), "yard", ".mp4"),
    Found(("source", "day 2"), "yard", ".mp4"),
    Found(("source",), "frames 7"),
]


def describe_lists(text_by_name, videos=VIDEOS, **options):
    label_lists = [(name, text.encode()) for name, text in text_by_name.items()]
    selector = RECIPES["folder"].create_clip_selector(Options(label_lists=label_lists, **options))
    return selector.describe(list(filter(selector.wants, videos)))


def get_classes_by_id(listing):
    return {entry.id: entry.class_name for entry in listing.entries.values()}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.csv", "video,label\ngate 2.mp4,fight\nday 1/yard,calm\nframes 7/,\n"),
        (
            "list.csv",
            '\ufeffMy clips;\r\n\r\nFile name;Class\r\n"gate 2.mp4"; Fight\r\n;\r\nday 1\\yard;calm\r\nframes 7;',
        ),
        ("list.csv", "video,label\ngate 2,1.0\nday 1/yard,0.0\nframes 7,-1\n"),
        ("list.txt", "gate 2.mp4 1\n./day 1/yard.mp4 0\nframes 7 -1\n"),
        ("list.txt", "path label\ngate 2\t1\n\nday 1/yard\t0\t\nframes 7\t-1\n"),
        ("list.csv", "sep=;\nframes 7;-1\ngate 2;1.000e+00\nday 1/yard;0.000e+00"),
        ("list.txt", "gate 2 30 1\nday 1/yard 30 0\nframes 7 30 -1\n"),
        ("list.csv", '"gate 2.mp4","1"\n"day 1/yard.mp4 0"\nframes 7;-1\n'),
    ],
)
def test_every_form_of_list_gives_the_same_clips(name, text):
    listing = describe_lists({name: text}, classes=["calm", "fight"])
    assert get_classes_by_id(listing) == {"gate 2": "fight", "day 1/yard": "calm", "frames 7": None}
    assert not listing.problems


def test_numbers_without_names_keep_their_order():
    assert describe_lists({"a.csv": "video,label\ngate 2,10\nframes 7,2"}).classes == ["2", "10"]
    assert describe_lists({"a.txt": "gate 2.mp4 2\nframes 7 0"}).classes == ["0", "1", "2"]


def test_file_names_and_split_cells_give_splits_to_labelled_clips_only():
    expected_protocols = {"default": {"gate 2": "train", "frames 7": "val"}}
    lists = {"trainlist01.txt": "gate 2.mp4 0", "my_val_split_1.txt": "frames 7 1\nday 1/yard.mp4"}
    assert describe_lists(lists).protocols == expected_protocols
    table = "video,label,split\ngate 2,a,train\nframes 7,a,val\nday 1/yard,,test\nday 2/yard,,"
    assert describe_lists({"test.csv": table}).protocols == expected_protocols
    videos = [Found(("source", "Train"), "gate 2", ".mp4"), Found(("source", "val"), "frames 7")]
    assert describe_lists({"a.csv": "video,label\ngate 2,a\nframes 7,a"}, videos).protocols == expected_protocols


@pytest.mark.parametrize(
    ("lists", "expected_message"),
    [
        ({"a.txt": "gate 2.mp4 0\nframes 7 2"}, "line 2: its label is 2, but the classes are numbered 0 to 1"),
        ({"a.txt": "yard.mp4 0"}, "could be source/day 1/yard.mp4 or"),
        ({"a.txt": "gate 2 0"}, "could be PATH LABEL or PATH NUM_FRAMES LABEL"),
        ({"a.txt": "\n"}, "a.txt is empty"),
        ({"a.csv": "name,kind\ngate 2,calm"}, "needs a header line"),
        ({"a.csv": "video,label,start,duration\ngate 2,calm,1,2"}, "but no column 'end'"),
        ({"a.csv": "video,label\ngate 2,calm\ngate 2.mp4,fight"}, "line 3: it gives the video of line 2 another label"),
        ({"train.txt": "frames 7 0", "val.txt": "frames 7 0"}, "line 1: frames 7 is also in train.txt"),
        ({"train.txt": "frames 7 0", "more.txt": "gate 2.mp4 0"}, "more.txt gives no split"),
    ],
)
def test_an_invalid_or_ambiguous_list_is_refused(lists, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        describe_lists(lists, [*VIDEOS, Found(("source",), "gate", ".avi")], classes=["calm", "fight"])


def test_a_class_file_has_names_with_or_without_numbers():
    assert read_class_list(b'calm\r\n\r\n"fight, armed"\r\n', "c.txt") == (["calm", "fight, armed"], 0)
    assert read_class_list(b"2 fight\n1 calm\n", "c.txt") == (["calm", "fight"], 1)
    for text, expected_message in [(b"0 calm\n2 fight", "consecutive"), (b"a\na", "twice"), (b" ", "no class")]:
        with pytest.raises(UsageError, match=expected_message):
            read_class_list(text, "c.txt")
