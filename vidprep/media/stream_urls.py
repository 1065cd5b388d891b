"""Validate the URL of a stream, and name it without its credentials."""

import re
from urllib.parse import urlsplit

from vidprep.errors import UsageError
from vidprep.storage import strip_credentials

STANDARD_INPUT = "-"
_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "tcp", "udp")
# A known scheme counts even without its two slashes, so that a mistyped URL is never printed as a path.
_URL_PREFIX = re.compile(rf"\s*(?:[\w+:-]{{2,}}://|(?:{'|'.join(_SCHEMES)}):)", re.IGNORECASE)
# Some cameras take the password in the path, as in /user=admin_password=secret_channel=1.
_PASSWORD_PARAMETER = re.compile(r"(pass(?:word|wd)?|pwd|token)=.*", re.IGNORECASE | re.DOTALL)


def is_stream_source(source: str) -> bool:
    return source == STANDARD_INPUT or bool(_URL_PREFIX.match(source))


def validate_stream_url(url: str) -> None:
    """The messages omit the URL, because the password of a malformed one cannot be located."""
    try:
        parts = urlsplit(url)
        _ = parts.port  # It raises ValueError if an unescaped character of the password ends the authority early.
    except ValueError:
        parts = None
    if not parts or not parts.hostname or url != url.strip() or "@" in parts.path + parts.query + parts.fragment:
        raise UsageError(
            "The URL is malformed. Write it as rtsp://USER:PASSWORD@HOST:PORT/PATH. In a password, write / as %2F, "
            "? as %3F and # as %23. After the host, write @ as %40."
        )
    if parts.scheme not in _SCHEMES:
        raise UsageError(f"The URL's scheme is {parts.scheme!r}, but must be one of: {', '.join(_SCHEMES)}.")


def redact_url(url: str) -> str:
    """`rtsp://me:secret@camera/1?token=secret` gives `rtsp://camera/1`. `url` must be valid."""
    return _PASSWORD_PARAMETER.sub(r"\1=", strip_credentials(url))
