"""The other choices for `--decoder`: decord, and the ffmpeg program through ffmpeg-python.

They report no timestamps, orientations or corruption, and can repeat, reorder or miscolour frames without an error.
So each of their frames is compared with PyAV's, which also supplies those properties. A difference is a DecodeError.
"""

import itertools
import subprocess
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Literal

import av
import numpy as np

from vidprep.errors import DecodeError
from vidprep.extras import import_optional
from vidprep.media.container import ALLOWED_FORMATS
from vidprep.media.picture import Picture
from vidprep.media.planes import BT601_MATRICES
from vidprep.media.tone_mapping import is_hdr
from vidprep.pixels import Pixels

_ADVICE = "build with --decoder av"
# The mean difference in levels that different implementations of a codec can have.
_MAX_MEAN_DIFFERENCE = 2


def decode_externally(
    backend: str, path: Path, stream_index: int, references: Iterator[Picture | None]
) -> Generator[Picture, None, None]:
    """Replace the pixels of `references`, which are PyAV's pictures from the first frame on."""
    pictures = (_require_intact(picture, backend) for picture in references)
    # The other library opens the file only after PyAV has decoded a frame from it, within the safety limits.
    first_picture = next(pictures, None)
    if first_picture is None:
        return
    all_pictures = itertools.chain([first_picture], pictures)
    if backend == "decord":
        yield from _decode_with_decord(path, all_pictures)
    else:
        yield from _decode_with_ffmpeg(path, stream_index, all_pictures)


def _require_intact(picture: Picture | None, backend: str) -> Picture:
    if picture is None:
        raise DecodeError(f"it has a damaged frame, which {backend} cannot skip; {_ADVICE}")
    return picture


def _get_frame(picture: Picture) -> av.VideoFrame:
    assert isinstance(picture.data, av.VideoFrame)
    return picture.data


def _are_similar(pixels: Pixels, expected: Pixels) -> bool:
    if pixels.shape != expected.shape:
        return False
    return bool(np.abs(pixels[::3].astype(np.int16) - expected[::3]).mean() <= _MAX_MEAN_DIFFERENCE)


def _decode_with_decord(path: Path, references: Iterator[Picture]) -> Iterator[Picture]:
    decord = import_optional("decord")
    reader = None
    try:
        for frame_index, reference in enumerate(references):
            frame = _get_frame(reference)
            if is_hdr(frame) or (frame.colorspace not in BT601_MATRICES and not frame.format.is_rgb):
                raise DecodeError(f"decord converts all colours as BT.601, and this video has others; {_ADVICE}")
            if reader is None:
                reader = decord.VideoReader(str(path.absolute()), num_threads=1)
                inverse_orientation = reference.orientation.invert()  # decord applies the container's rotation.
            pixels = inverse_orientation.apply(reader.next().asnumpy())
            if not _are_similar(pixels, np.asarray(frame.to_ndarray(format="rgb24", threads=1), np.uint8)):
                raise DecodeError(f"decord decodes frame {frame_index} wrongly; {_ADVICE}")
            yield reference._replace(data=av.VideoFrame.from_numpy_buffer(pixels, "rgb24"))
    except (decord.DECORDError, RuntimeError, StopIteration) as error:
        raise DecodeError(f"decord cannot decode it; {_ADVICE}") from error


def _decode_with_ffmpeg(path: Path, stream_index: int, references: Iterator[Picture]) -> Iterator[Picture]:
    """The program outputs its decoder's own planes, so that colours are converted once, by the shared code."""
    ffmpeg = import_optional("ffmpeg")
    source = ffmpeg.input(
        f"file:{path.absolute()}", format_whitelist=ALLOWED_FORMATS, noautorotate=None, threads=1, flags="+bitexact"
    )
    first_reference = next(references)
    pixel_format = _get_frame(first_reference).format.name
    output = source[str(stream_index)].output(
        "pipe:", format="rawvideo", pix_fmt=pixel_format, autoscale=0, threads=1, fps_mode="passthrough"
    )
    command = output.global_args("-nostdin", "-loglevel", "error").compile()
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        assert process.stdout
        for frame_index, reference in enumerate(itertools.chain([first_reference], references)):
            expected_frame = _get_frame(reference)
            expected_data = _create_raw_codec(expected_frame, "w").encode(expected_frame)[0]
            data = process.stdout.read(expected_data.size)
            if len(data) < expected_data.size:
                process.wait()
                log.seek(0)
                last_message = log.read().strip().rpartition("\n")[2].rpartition(": ")[2]
                raise DecodeError(f"ffmpeg cannot decode frame {frame_index} ({last_message}); {_ADVICE}")
            if not _are_similar(np.frombuffer(data, np.uint8), np.frombuffer(bytes(expected_data), np.uint8)):
                raise DecodeError(f"ffmpeg decodes frame {frame_index} differently; {_ADVICE}")
            (frame,) = _create_raw_codec(expected_frame, "r").decode(av.Packet(data))
            for name in ("colorspace", "color_range", "color_trc", "color_primaries"):
                setattr(frame, name, getattr(expected_frame, name))
            yield reference._replace(data=frame)


def _create_raw_codec(frame: av.VideoFrame, mode: Literal["r", "w"]) -> av.VideoCodecContext:
    codec = av.CodecContext.create("rawvideo", mode)
    assert isinstance(codec, av.VideoCodecContext)
    codec.width = frame.width
    codec.height = frame.height
    codec.pix_fmt = frame.format.name
    codec.thread_count = 1
    return codec
