"""Progress bars. They appear only if the caller asks for them and standard error is a terminal."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def create_progress_bar(title: str, *, unit: str, total: int | None, enabled: bool, initial: int = 0) -> "tqdm[Any]":
    return tqdm(desc=title, total=total, initial=initial, unit=unit, leave=False, disable=None if enabled else True)


def track_progress[T](items: Iterable[T], title: str, *, unit: str, total: int | None, enabled: bool) -> Iterable[T]:
    with create_progress_bar(title, unit=unit, total=total, enabled=enabled) as progress_bar:
        for item in items:
            yield item
            progress_bar.update()
