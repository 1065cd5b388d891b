"""The `vidprep` command: parsing and printing only. Each command is one call of a public function."""

from vidprep.cli.entry_point import main

__all__ = ["main"]
