"""The units of a cut list's times, in its header and in its cells."""

from fractions import Fraction

import pytest

from vidprep.errors import UsageError
from vidprep.manifests.cut_list import parse_seconds, read_cut_list
from vidprep.manifests.times import Time


def read_row(titles, cells):
    """Read a cut list of one row. `titles` and `cells` give its time columns, separated by semicolons."""
    (row,) = read_cut_list(f"video;label;{titles}\nv;a;{cells}\n".encode(), "cuts.csv")
    return row


def read_end(start_title, cell):
    """Return the end of a cut from 0 to `cell`, under two titles in the style of `start_title`."""
    end_title = start_title.replace("start", "end").replace("Start", "End").replace("START", "END")
    return read_row(f"{start_title};{end_title}", f"0;{cell}").end


@pytest.mark.parametrize(
    ("cell", "titles"),
    [
        ("90", ["start", "Start time", "start_s", "Start (sec.)", "startSeconds", "t_start", "Start time in seconds"]),
        ("1.5", ["Start (min)", "start_minutes", "START [MIN]", "start/min", "StartMins", "start (m)"]),
        ("0,025", ["Start (h)", "start_hours", "start (hrs)"]),
        ("90000", ["start_ms", "start [ms]", "startTimeMs", "starttimems", "Start (mSec)", "startMilliSeconds"]),
        ("90000", ["start_offset_ms", "clip_start_msec", "start (ms) *"]),
        ("90000000", ["start_us", "start (\N{MICRO SIGN}s)", "Start (microseconds)"]),
        ("0:01:30", ["start", "start (s)", "start (hh:mm:ss)", "Start [H:MM:SS.fff]", "start_timecode"]),
        ("1:30", ["start", "start (mm:ss)", "Start (min:sec)", "start (m:s)", "start_mm_ss", "Start (min)"]),
        ("0:01.5", ["start (hh:mm)", "Start (h:min)", "start (h)"]),
    ],
)
def test_the_unit_is_read_from_the_header(cell, titles):
    assert {title: read_end(title, cell) for title in titles} == dict.fromkeys(titles, Time(90))


@pytest.mark.parametrize("cell", ["25", "25.0", "25 frames"])
def test_frame_columns_give_frame_indices(cell):
    titles = ["start_frame", "Frame start", "StartFrame", "start (frame)", "STARTFRAME", "Start frame #"]
    titles += ["start_frame_idx", "start [frames]", "Start (frame no.)", "start frame (0-based)"]
    assert {title: read_end(title, cell) for title in titles} == dict.fromkeys(titles, Time(25, is_frame_index=True))


@pytest.mark.parametrize(
    ("titles", "cells"),
    [
        ("From (min);To (min)", "1;1.5"),
        ("begin_ms;stopMs", "60000;90000"),
        ("start (min);end (s)", "1;90"),
        ("start (s);end", "60;90"),
        ("start (inclusive);end (exclusive)", "60;90"),
        ("start;end", "60000 ms;1.5 MIN"),
        ("start_ms;end_ms", "6e4;9.000E+04"),
        ("start;end", "1m;1 min 30 s"),
        ("start;end", "60000000us;0.025h"),
        ("start;end", "1:00 min;1:30 s"),
        ("start_min;end_min", "1 min;1.5 minutes"),
        ("start;end;start_frame;end_frame", "60;90;1500;2250"),
        ("start_frame;end_frame;start_sec;end_sec", "1500;2250;60;90"),
        ("start_date;start_ms;end_ms;assigned_to", "May;60000;90000;me"),
    ],
)
def test_equivalent_rows_give_the_same_interval(titles, cells):
    row = read_row(titles, cells)
    assert (row.start, row.end) == (Time(60), Time(90))


@pytest.mark.parametrize("cell", ["5E-01", "5.00E-01", "5,00E-01", "5e-1"])
def test_a_time_with_a_negative_exponent_is_read(cell):
    assert read_row("start;end", f"{cell};2").start == Time(0.5)


def test_three_decimals_are_accepted_in_milliseconds_if_another_cell_shows_the_decimal_separator():
    assert read_row("start_ms;end_ms", "33.367;1001.000").start == Time(Fraction("0.033367"))


@pytest.mark.parametrize(
    ("delimiter", "start", "end"), [(",", '"1,200"', '"1,250"'), (";", "950", "1.250"), ("\t", "950", "1,250")]
)
def test_seconds_with_a_probable_thousands_separator_are_refused(delimiter, start, end):
    text = delimiter.join(["video", "label", "start", "end\nv", "a", start, end])
    with pytest.raises(UsageError, match="ambiguous in seconds"):
        read_cut_list(text.encode(), "cuts.csv")


@pytest.mark.parametrize(
    ("delimiter", "start", "end"),
    [(",", "1", "1.250"), (",", '"0,5"', '"1,250"'), (";", "1", "1,250"), (";", "1.000", "1.250")],
)
def test_seconds_with_three_decimals_are_accepted(delimiter, start, end):
    text = delimiter.join(["video", "label", "start", "end\nv", "a", start, end])
    (row,) = read_cut_list(text.encode(), "cuts.csv")
    assert row.end == Time(Fraction(5, 4))


@pytest.mark.parametrize(
    ("titles", "cause"),
    [
        ("start (ticks);end (ticks)", "'start (ticks)' has the unknown unit 'ticks'"),
        ("startNs;endNs", "'startNs' has the unknown unit 'ns'"),
        ("start (%);end (%)", "unknown unit '%'"),
        ("start (1/25 s);end (1/25 s)", "unknown unit '1 25 s'"),
        ("start (ss:ff);end (ss:ff)", "unknown unit 'ss ff'"),
        ("start_index;end_index", "unknown unit 'index'"),
        ("start_frame;end_frame (inclusive)", "the end is exclusive"),
        ("start_frame;end_time", "'start_frame' is in frames, but 'end_time' has no unit"),
        ("start;End (min)", "'End (min)' is in minutes, but 'start' has no unit"),
        ("start_min;start_sec;end_min;end_sec", "'start_sec' and 'start_min' give the start in two units"),
        ("start_ms;end_ms;start_frame;end_frame", "two columns named 'start': 'start_ms' and 'start_frame'"),
    ],
)
def test_an_unknown_or_ambiguous_unit_in_the_header_is_refused(titles, cause):
    with pytest.raises(UsageError) as raised:
        read_row(titles, "1;2")
    assert cause in str(raised.value)


@pytest.mark.parametrize(
    ("title", "cell", "cause"),
    [
        ("start (min)", "90 s", "'90 s' is in seconds, but the unit in the header is minutes"),
        ("start (s)", "1500 ms", "is in milliseconds, but the unit in the header is seconds"),
        ("start_frame", "2 s", "the unit in the header is frames"),
        ("start_frame", "2.5", "'2.5' is not an integer, but its unit is frames"),
        ("start_frame", "0:02", "its unit is frames"),
        ("start_ms", "0:02", "its unit is milliseconds"),
        ("start (mm:ss)", "1.30", "has no colon, but the unit in the header is mm:ss"),
        ("start (mm:ss)", "01:30:00", "3 fields, but its unit is mm:ss"),
        ("start (hh:mm:ss)", "01:30", "2 fields, but its unit is hh:mm:ss"),
        ("start (hh:mm)", "0:75", "more than 59"),
        ("start_ms", "1,500", "'1,500' is ambiguous in milliseconds; write 1500"),
        ("start_frame", "1.000", "ambiguous in frames"),
        ("start", "1,500 ms", "ambiguous in milliseconds"),
        ("start_us", "1,500,000", "no thousands separator"),
        ("start", "3 days", "unknown unit 'days'"),
        ("start", "1 s 5 frames", "do not add frames to a time"),
        ("start", "25 frames", "only one of its start (0) and its end (25 frames) is in frames"),
    ],
)
def test_a_cell_that_is_ambiguous_or_contradicts_the_header_is_refused(title, cell, cause):
    with pytest.raises(UsageError, match="line 2") as raised:
        read_end(title, cell)
    assert cause in str(raised.value)


def test_parse_seconds_refuses_frames():
    with pytest.raises(ValueError, match="in frames"):
        parse_seconds("25 frames")
