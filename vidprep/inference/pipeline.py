"""Read sources one after another, and score their windows."""

import itertools
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vidprep.errors import DecodeError, NetworkError
from vidprep.inference.file_windows import read_file_windows
from vidprep.inference.prefetching import prefetch_items
from vidprep.inference.records import DroppedWindows, Gap, ScoredWindow
from vidprep.inference.scorer import WindowScorer
from vidprep.inference.sources import Source
from vidprep.inference.stream_windows import read_stream_windows
from vidprep.inference.windows import EncodedWindow, WindowSettings

# How far reading runs ahead of rendering, and rendering ahead of the network.
_PREFETCHED_WINDOW_COUNT = 2


class WindowResult(NamedTuple):
    scored: ScoredWindow
    encoded: EncodedWindow


class SourceEnd(NamedTuple):
    """The last item of every source."""

    error: DecodeError | NetworkError | None


type PipelineItem = WindowResult | Gap | DroppedWindows | SourceEnd
type _UnscoredItem = EncodedWindow | Gap | DroppedWindows | SourceEnd


@dataclass(frozen=True)
class Pipeline:
    scorer: WindowScorer
    settings: WindowSettings
    max_latency_seconds: float
    reconnect_seconds: float

    def score_sources(self, sources: Iterable[Source]) -> Generator[tuple[Source, PipelineItem]]:
        """Yield the items of each source in order. A source's error does not stop the later sources."""
        for is_file, group in itertools.groupby(sources, key=lambda source: source.path is not None):
            if is_file:
                yield from self._score_files(list(group))
            else:
                for source in group:
                    yield from self._score_stream(source)

    def _score_files(self, sources: list[Source]) -> Iterator[tuple[Source, PipelineItem]]:
        """Forward passes are filled across windows and across files."""
        with closing(prefetch_items(self._render_files(sources), _PREFETCHED_WINDOW_COUNT)) as clips:
            for (source, item), probabilities in self.scorer.score_views(clips):
                yield source, _create_result(source, item, probabilities) if isinstance(item, EncodedWindow) else item

    def _render_files(
        self, sources: list[Source]
    ) -> Generator[tuple[tuple[Source, _UnscoredItem], NDArray[np.float32] | None]]:
        with closing(prefetch_items(self._read_files(sources), _PREFETCHED_WINDOW_COUNT)) as items:
            for source, item in items:
                yield (source, item), self.scorer.render_window(item) if isinstance(item, EncodedWindow) else None

    def _read_files(self, sources: list[Source]) -> Generator[tuple[Source, _UnscoredItem]]:
        for source in sources:
            assert source.path
            for item in _append_source_end(read_file_windows(source.path, self.settings)):
                yield source, item

    def _score_stream(self, source: Source) -> Iterator[tuple[Source, PipelineItem]]:
        """Each window is scored as soon as it is complete, without waiting to fill a forward pass."""
        items = read_stream_windows(
            source.address,
            source.name,
            self.settings,
            max_latency_seconds=self.max_latency_seconds,
            reconnect_seconds=self.reconnect_seconds,
        )
        with closing(items):
            for item in _append_source_end(items):
                if isinstance(item, EncodedWindow):
                    yield source, _create_result(source, item, self.scorer.score_window(item))
                else:
                    yield source, item


def _append_source_end(items: Iterable[_UnscoredItem]) -> Iterator[_UnscoredItem]:
    try:
        yield from items
    except (DecodeError, NetworkError) as error:
        yield SourceEnd(error)
    else:
        yield SourceEnd(None)


def _create_result(source: Source, window: EncodedWindow, probabilities: dict[str, float]) -> WindowResult:
    scored_window = ScoredWindow(
        source=source.name,
        start_seconds=window.start_seconds,
        end_seconds=window.end_seconds,
        probabilities=probabilities,
        first_frame_seconds=window.timestamps[0],
        last_frame_seconds=window.timestamps[-1],
        frame_rate=window.frame_rate,
    )
    return WindowResult(scored_window, window)
