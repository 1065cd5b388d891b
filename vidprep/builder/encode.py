"""Encode one source, whole or in cuts, into staged files."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from vidprep.builder.index_files import save_index_if_long
from vidprep.builder.staging import StagedClipWriter
from vidprep.builder.tasks import ClipSpec, EncodedClip, Failure, ImageFile, Outcome, Task
from vidprep.duplicates import SignatureBuilder
from vidprep.errors import DecodeError
from vidprep.media import (
    EncodedFrame,
    FrameEncoder,
    FrameIndex,
    Indices,
    NotVideoError,
    Picture,
    Size,
    VideoDecoder,
    translate_ffmpeg_errors,
)

# Nine hours at 30 frames a second.
MAX_FRAMES = 1_000_000


def encode(
    task: Task,
    heartbeat: Callable[[], None] = lambda: None,
    *,
    index: FrameIndex | None = None,
    served_file: BinaryIO | None = None,
) -> list[Outcome]:
    """Return one outcome for each of the task's clips.

    Args:
        task: The source, and the clips to take from it.
        heartbeat: Called for every packet or image, so that a slow clip can be told from one that hangs.
        index: The video's frame index, if it has been built already.
        served_file: The open file, if the task's source is a `ServedFile`.
    """
    fps = task.settings.fps
    outcomes: dict[ClipSpec, Outcome] = {}
    try:
        with translate_ffmpeg_errors():
            if isinstance(task.source, list):
                return [_encode_images(task, task.source, heartbeat)]
            source = task.source if isinstance(task.source, Path) else served_file
            assert source
            with VideoDecoder(source, index, backend=task.settings.decoder, heartbeat=heartbeat) as decoder:
                if task.is_probe:
                    if isinstance(task.index_file, Path):
                        save_index_if_long(decoder.index, task.index_file)
                    return [decoder.index.get_timeline()]
                if fps is None and task.clips[0].span is None:
                    return [_encode_whole_video(task, decoder)]
                _encode_selections(task, decoder, fps, outcomes)
    except DecodeError as error:
        failure = Failure(str(error), isinstance(error, NotVideoError))
        return [outcomes.get(clip, failure) for clip in task.clips]
    return [outcomes[clip] for clip in task.clips]


class _ClipWriter:
    """Writes one clip's staged file. Closing it before `finish` removes the file."""

    def __init__(self, task: Task, clip: ClipSpec, fps: float | None) -> None:
        # The size of the clip's first frame, once it has one.
        self.size: Size | None = None
        self.frame_count = 0
        self._staged_file = StagedClipWriter(task.staging_directory / clip.digest, task.settings, fps)
        self._signature = SignatureBuilder(fps)
        self._metadata: dict[str, Any] = {"fps": fps, "source_sha256": clip.digest}
        if clip.span:
            self._metadata |= {"start": float(clip.span.start), "end": float(clip.span.end)}

    def add_frame(self, frame: EncodedFrame) -> None:
        self.frame_count += 1
        _validate_frame_count(self.frame_count)
        self.size = frame.size
        self._staged_file.write_frame(frame.data)
        if frame.thumbnail is not None:
            self._signature.add_frame(frame.thumbnail, frame.size)

    def finish(self) -> EncodedClip:
        width, height = self.size or (0, 0)
        return self._staged_file.finish(self._signature.finish(), width=width, height=height, **self._metadata)

    def close(self) -> None:
        self._staged_file.close()


def _validate_frame_count(frame_count: int) -> None:
    if frame_count > MAX_FRAMES:
        raise DecodeError(f"it has over {MAX_FRAMES:,} frames, the limit for one clip; cut it with --clip-seconds")


def _create_frame_encoder(task: Task) -> FrameEncoder:
    settings = task.settings
    as_jpeg = settings.codec.stores_jpegs
    return FrameEncoder(
        settings.short_side, settings.quality, as_jpeg=as_jpeg, with_thumbnails=task.computes_signatures
    )


def _encode_images(task: Task, images: Sequence[ImageFile], heartbeat: Callable[[], None]) -> EncodedClip:
    _validate_frame_count(len(images))
    encoder = _create_frame_encoder(task)
    with closing(_ClipWriter(task, task.clips[0], None)) as writer:
        for path, images_in_file in itertools.groupby(images, lambda image: image.path):
            with open(path, "rb") as file:
                for image in images_in_file:
                    file.seek(image.offset)
                    try:
                        frame = encoder.encode_image(file.read(image.size), writer.size)
                    except DecodeError as error:
                        raise DecodeError(f"its frame {image.name} is {error}") from error
                    writer.add_frame(frame)
                    heartbeat()
        return writer.finish()


def _encode_whole_video(task: Task, decoder: VideoDecoder) -> EncodedClip:
    """Every frame is stored, so no frame index is built: for some short clips that would mean decoding them twice."""
    _validate_frame_count(decoder.packet_count)
    encoder = _create_frame_encoder(task)
    with (
        closing(_ClipWriter(task, task.clips[0], float(decoder.frame_rate))) as writer,
        closing(decoder.decode_all_frames()) as pictures,
    ):
        for picture in pictures:
            writer.add_frame(encoder.encode_picture(picture, writer.size))
        return writer.finish()


def _encode_selections(task: Task, decoder: VideoDecoder, fps: float | None, outcomes: dict[ClipSpec, Outcome]) -> None:
    """Decode the frames of all clips in one pass. `outcomes` keeps the finished clips if this raises an error."""
    index = decoder.index
    selections: dict[ClipSpec, Indices] = {}
    is_selected = np.zeros(len(index), np.bool_)
    for clip in task.clips:
        try:
            frame_indices = index.select_frames(clip.span, fps)
            _validate_frame_count(len(frame_indices))
        except DecodeError as error:
            outcomes[clip] = Failure(str(error))
        else:
            selections[clip] = frame_indices
            is_selected[frame_indices] = True

    stored_rate = index.frame_rate if fps is None else min(Fraction(fps), index.frame_rate)
    with (
        closing(_FrameDistributor(task, index, selections, float(stored_rate), outcomes)) as distributor,
        closing(decoder.decode_frames(np.flatnonzero(is_selected).astype(np.int32))) as pictures,
    ):
        for frame_index, picture in pictures:
            distributor.add_picture(frame_index, picture)
            if len(outcomes) == len(task.clips):
                break


class _FrameDistributor:
    """Gives each frame to every clip that selects it. Clips may overlap, and each fails on its own."""

    def __init__(
        self,
        task: Task,
        index: FrameIndex,
        selections: dict[ClipSpec, Indices],
        fps: float,
        outcomes: dict[ClipSpec, Outcome],
    ) -> None:
        self._task = task
        self._index = index
        self._selections = selections
        self._fps = fps
        self._outcomes = outcomes
        self._encoder = _create_frame_encoder(task)
        self._waiting_clips = deque(sorted(selections, key=lambda clip: int(selections[clip][0])))
        self._writers: dict[ClipSpec, _ClipWriter] = {}

    def add_picture(self, frame_index: int, picture: Picture | None) -> None:
        while self._waiting_clips and self._selections[self._waiting_clips[0]][0] == frame_index:
            clip = self._waiting_clips.popleft()
            self._writers[clip] = _ClipWriter(self._task, clip, self._fps)
        # Overlapping clips share an encoded frame, unless the video's size changed between their first frames.
        frames_by_size: dict[Size | None, EncodedFrame] = {}
        for clip in self._find_clips(frame_index):
            writer = self._writers[clip]
            try:
                if picture is None:
                    raise DecodeError(f"its frame at {float(self._index.get_time(frame_index)):.3f} s is damaged")
                if writer.size not in frames_by_size:
                    frames_by_size[writer.size] = self._encoder.encode_picture(picture, writer.size)
                writer.add_frame(frames_by_size[writer.size])
                if writer.frame_count == len(self._selections[clip]):
                    self._outcomes[clip] = writer.finish()
            except DecodeError as error:
                self._outcomes[clip] = Failure(str(error))
            if clip in self._outcomes:
                self._writers.pop(clip).close()

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()

    def _find_clips(self, frame_index: int) -> Iterable[ClipSpec]:
        """Return the open clips whose next frame this is."""
        return [
            clip for clip, writer in self._writers.items() if self._selections[clip][writer.frame_count] == frame_index
        ]
