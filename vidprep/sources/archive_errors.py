"""How the reading of an archive fails."""

from collections.abc import Iterator

from vidprep.errors import DecodeError


class ArchiveError(Exception):
    """An archive cannot be read any further."""


class UnsupportedArchiveError(ArchiveError):
    """An archive may be intact, but another program has to unpack it."""


def refuse_link() -> Iterator[bytes]:
    """The chunks of a link or a sparse file. Only reading them raises, so a link that is no clip is harmless."""
    yield from ()
    raise DecodeError("a link or sparse file inside an archive; unpack the archive and build from the directory")
