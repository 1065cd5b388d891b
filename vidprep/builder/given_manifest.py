"""A manifest that the user gives with `--manifest` or `--import`, or that lies in the output directory."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from vidprep.errors import Problem, UsageError
from vidprep.manifests import ManifestRow, match_rows, read_manifest

_MAX_PROTOCOL_NAME_LENGTH = 100


@dataclass(frozen=True)
class GivenManifest:
    path: Path
    rows: Sequence[ManifestRow]

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.exists():
            raise UsageError(f"{path} does not exist. Check the path.")
        return cls(path, read_manifest(path.read_bytes(), str(path)))

    def match_clips(
        self, classes: Sequence[str], labels: Mapping[str, int]
    ) -> tuple[dict[str, str], list[ManifestRow]]:
        """The split of each clip that it names, and its rows that name no clip."""
        return match_rows(self.rows, str(self.path), classes, labels)

    def find_excluded_ids(self, classes: Sequence[str], labels: Mapping[str, int]) -> list[str]:
        """The clips whose row has an empty split."""
        rows = [row._replace(split="excluded") for row in self.rows if not row.split]
        splits, _ = match_rows(rows, str(self.path), classes, labels)
        return sorted(splits)

    def find_absent_clips(
        self, classes: Sequence[str], labels: Mapping[str, int], known_problems: Sequence[Problem]
    ) -> list[Problem]:
        splits, unknown_rows = self.match_clips(classes, labels)
        if not splits:
            raise UsageError(
                f"No id in {self.path} is one of these clips: it has {self.rows[0].id!r}, and they {min(labels)!r}."
            )
        reported_ids = {problem.name for problem in known_problems}
        return [
            Problem(row.id, f"not in the sources ({self.path.name}, line {row.line_number})")
            for row in unknown_rows
            if row.id not in reported_ids
        ]


def get_protocol_name(manifest_path: Path) -> str:
    """`My split.csv` gives `My-split`."""
    return re.sub(r"[^\w-]+", "-", manifest_path.stem).strip("-_")[:_MAX_PROTOCOL_NAME_LENGTH] or "manifest"
