"""Open a video file safely, and read what its header says about the main stream."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import BinaryIO

import av
from av.stream import Discard, Disposition

from vidprep.errors import DecodeError, is_resource_error
from vidprep.media.geometry import MAX_PIXELS, Crop, parse_crop, validate_size
from vidprep.sources import detect_image_codec

# Formats that hold their own frames. A playlist would make FFmpeg open other files or addresses.
ALLOWED_FORMATS = (
    "asf,av1,avi,dhav,dv,flv,gif,h264,hevc,ivf,m4v,matroska,mjpeg,mov,mpeg,mpegts,mpegvideo,mxf,nut,obu,ogg,"
    "rm,yuv4mpegpipe"
)
# Formats with no global header or index. They can be read from any byte offset, and joined by concatenation.
STREAMING_FORMATS = frozenset({"h264", "hevc", "m4v", "mjpeg", "mpeg", "mpegts", "mpegvideo"})
# FFmpeg then refuses to allocate a larger frame, also in the middle of a stream.
DECODER_LIMITS = {"max_pixels": str(MAX_PIXELS)}
# With these options the H.264 and HEVC decoders parse only headers, and still output frames in display order.
SKIP_PIXELS = {"skip_pred": "all", "skip_idct": "all", "skip_loop_filter": "all"}


class NotVideoError(DecodeError):
    """The file is not a video at all, as opposed to a corrupt video."""


@dataclass(frozen=True)
class StreamHeader:
    """What the container states about its main video stream."""

    format_name: str
    codec_name: str
    stream_index: int
    time_base: Fraction
    # The frame rates that the container and the codec state, most trusted first. Any of them may be wrong.
    stated_rates: tuple[Fraction, ...]
    sample_aspect_ratio: Fraction
    display_matrix: bytes | None
    crop: Crop | None
    # The largest number of frames that precede a frame in decode order and follow it in display order.
    reorder_depth: int


def open_container(file: BinaryIO) -> av.container.InputContainer:
    """Open `file` by its content alone, whatever its name."""
    if file.seek(0, io.SEEK_END) == 0:
        raise NotVideoError("the file is empty")
    file.seek(0)
    format_name = _detect_format(file.read(16))
    file.seek(0)
    try:
        return av.open(
            _UnnamedFile(file),
            "r",
            format_name,
            options=DECODER_LIMITS | SKIP_PIXELS,  # For the decoders that probe the streams.
            container_options={"format_whitelist": ALLOWED_FORMATS},
        )
    except av.FFmpegError as error:
        raise NotVideoError("not a video, or one whose header or index is missing") from error


def select_main_stream(container: av.container.InputContainer) -> av.VideoStream:
    """Select the default stream, or else the largest, as the ffmpeg program does. The demuxer skips the others."""
    cover_art = Disposition.attached_pic | Disposition.timed_thumbnails
    streams = [stream for stream in container.streams.video if not stream.disposition & cover_art]
    if not streams:
        raise NotVideoError("it has no video stream")
    main_stream = max(streams, key=_score_stream)
    if main_stream.codec_context is None:
        raise DecodeError("FFmpeg has no decoder for its codec")
    validate_size(main_stream.codec_context.width, main_stream.codec_context.height)
    for stream in container.streams:
        if stream.index != main_stream.index:
            stream.discard = Discard.all
    return main_stream


def read_stream_header(stream: av.VideoStream) -> StreamHeader:
    codec = stream.codec_context
    side_data = codec.coded_side_data
    rates = (stream.average_rate, stream.guessed_rate, codec.framerate)
    return StreamHeader(
        format_name=stream.container.format.name.partition(",")[0],
        codec_name=codec.codec.canonical_name,
        stream_index=stream.index,
        time_base=to_fraction(stream.time_base),
        stated_rates=tuple(rate for rate in map(to_fraction, rates) if rate > 0),
        sample_aspect_ratio=to_fraction(stream.sample_aspect_ratio) or Fraction(1),
        display_matrix=side_data.get("display_matrix"),
        crop=parse_crop(side_data.get("frame_cropping")),
        reorder_depth=codec.reorder_depth,
    )


def to_fraction(rational: av.AVRational | None) -> Fraction:
    """An undefined ratio, such as 0/0, gives 0."""
    if not rational or not rational.denominator:
        return Fraction(0)
    return Fraction(rational.numerator, rational.denominator)


@contextmanager
def translate_ffmpeg_errors() -> Iterator[None]:
    """Raise FFmpeg's errors as `DecodeError`, except those that are no fault of the video."""
    try:
        yield
    except av.FFmpegError as error:
        raise_if_resource_error(error)
        raise DecodeError(f"damaged ({error.strerror})") from error


def raise_if_resource_error(error: av.FFmpegError) -> None:
    """A full disk or a lack of memory stops the build, as an `OSError`."""
    os_error = OSError(error.errno, error.strerror)
    if is_resource_error(os_error):
        raise os_error from error


def _detect_format(magic: bytes) -> str | None:
    """Return None to let FFmpeg probe the format."""
    if magic.startswith(b"RIFF") and magic[8:12] == b"AVI ":  # Probing is a measurable part of a short clip's cost.
        return "avi"
    # Without a file name, FFmpeg fails to recognise some raw streams of JPEGs.
    return "mjpeg" if detect_image_codec(magic) == "mjpeg" else None


def _score_stream(stream: av.VideoStream) -> int:
    codec = stream.codec_context
    area = codec.width * codec.height if codec else 0
    return area + 5_000_000 if stream.disposition & Disposition.default else area


class _UnnamedFile:
    """A file without its name and without `close`, so that FFmpeg neither guesses from the suffix nor closes it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.read = file.read
        self.tell = file.tell

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):  # A corrupt index can point anywhere.
            return -1
