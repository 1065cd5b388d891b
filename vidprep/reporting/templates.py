"""Fill in the HTML templates of this package. Every value is escaped."""

from pathlib import Path

import jinja2

from vidprep.reporting.terminal import escape_control_characters

_MAX_TEXT_LENGTH = 160


def read_asset(file_name: str) -> str:
    return Path(__file__).with_name(file_name).read_text("utf-8")


def render_template(file_name: str, **values: object) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {
        "format_count": "{:,}".format,
        "format_percent": "{:.1%}".format,
        "escape_controls": escape_control_characters,
        "shorten": shorten_text,
    }
    return environment.from_string(read_asset(file_name)).render(values)


def shorten_text(text: str) -> str:
    """Escape control characters, and drop the middle of a long text: ids usually differ at the end."""
    text = escape_control_characters(text)
    if len(text) <= _MAX_TEXT_LENGTH:
        return text
    half_length = _MAX_TEXT_LENGTH // 2
    return f"{text[:half_length]}\N{HORIZONTAL ELLIPSIS}{text[-half_length:]}"
