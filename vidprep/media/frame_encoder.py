"""Scale and compress a frame for storage: as a JPEG, or as planes for the video store."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any, NamedTuple

import av
import cv2
import numpy as np
import simplejpeg
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.typing import NDArray

from vidprep.dataset import pack_video_planes
from vidprep.duplicates import get_reduction_factor
from vidprep.errors import DecodeError
from vidprep.media.container import DECODER_LIMITS
from vidprep.media.geometry import (
    SIZE_LIMIT_MESSAGE,
    UPRIGHT,
    Orientation,
    Size,
    compute_stored_size,
    fit_size,
    read_orientation,
    validate_size,
)
from vidprep.media.jpeg_encoder import JpegEncoder
from vidprep.media.jpeg_padding import count_extraneous_bytes, is_alignment, iterate_unpadded_versions
from vidprep.media.picture import Picture
from vidprep.media.planes import AREA_INTERPOLATION, PlaneScaler, can_resize_bilinear, has_yuv_planes
from vidprep.media.tone_mapping import is_hdr, tone_map
from vidprep.media.ycgco import YCGCO_MATRIX, convert_ycgco
from vidprep.pixels import BilinearResampler, Pixels, allocate_frame_buffer
from vidprep.sources import detect_image_codec

_RGB_INTERPOLATION = AREA_INTERPOLATION | Interpolation.FULL_CHR_H_INT | Interpolation.FULL_CHR_H_INP
_HUFFMAN_TABLE_MARKER = b"\xff\xc4"
_START_OF_SCAN_MARKER = b"\xff\xda"
_END_MARKER = b"\xff\xd9"
_SQUARE_PIXELS = Fraction(1)

_get_resampler = functools.lru_cache(64)(BilinearResampler)


class EncodedFrame(NamedTuple):
    # A JPEG, or the planes that `Mp4Writer` takes.
    data: bytes | Pixels
    size: Size
    # The frame in grey, reduced for `SignatureBuilder`, if thumbnails were requested.
    thumbnail: Pixels | None


class _Layout(NamedTuple):
    """The steps from a decoded frame to a stored one: scale, orient, then pad with black."""

    scaled_size: Size
    orientation: Orientation
    stored_size: Size


class FrameEncoder:
    """Encodes the frames of any number of clips. It reuses buffers, so each thread needs its own.

    All frames of a clip have the size of its first: pass `size=None` for that one, and its `size` for the others.
    """

    def __init__(self, short_side: int, quality: int, *, as_jpeg: bool = True, with_thumbnails: bool = False) -> None:
        self._short_side = short_side
        self._jpeg_encoder = JpegEncoder(quality)
        self._as_jpeg = as_jpeg
        self._with_thumbnails = with_thumbnails
        self._rgb_reformatter = VideoReformatter()
        self._plane_scaler = PlaneScaler()
        self._rgbx_buffer = np.empty(0, np.uint8)
        self._last_layout: tuple[object, _Layout] | None = None

    def encode_picture(self, picture: Picture, size: Size | None = None) -> EncodedFrame:
        """Encode a video's frame. If its aspect ratio is not that of `size`, it gets black bars, as in a player."""
        return self._encode(picture, size, is_video=True)

    def encode_image(self, data: bytes, size: Size | None = None) -> EncodedFrame:
        """Encode the contents of an image file, oriented as its EXIF tag says, and stretched to `size`."""
        codec = detect_image_codec(data)
        if codec is None:
            raise DecodeError("not an image" if data else "empty")
        if codec == "mjpeg":
            has_exif = data.find(b"Exif\0\0", 0, data.find(_START_OF_SCAN_MARKER)) >= 0
            orientation = read_orientation(_decode_image(data, codec)) if has_exif else UPRIGHT
            picture = Picture(data, orientation, _SQUARE_PIXELS)
        else:
            frame = _decode_image(data, codec)
            picture = Picture(frame, read_orientation(frame), _SQUARE_PIXELS)
        return self._encode(picture, size, is_video=False)

    def _encode(self, picture: Picture, size: Size | None, *, is_video: bool) -> EncodedFrame:
        data = picture.data
        if isinstance(data, av.VideoFrame):
            layout = self._get_layout((data.width, data.height), picture, size, is_video)
            return self._encode_frame(data, layout)

        def encode_jpeg(jpeg: bytes, *, strict: bool) -> EncodedFrame:
            height, width, colorspace, _ = simplejpeg.decode_jpeg_header(jpeg, strict=strict)
            layout = self._get_layout((width, height), picture, size, is_video)
            if strict and self._can_store_unchanged(jpeg, (width, height), colorspace, layout):
                # A video's frame is always checked. An image file is trusted if it ends as it should.
                needs_check = is_video or not jpeg.endswith(_END_MARKER)
                return self._store_unchanged(jpeg, (width, height), needs_check=needs_check)
            return self._transcode_jpeg(jpeg, (width, height), layout, strict=strict)

        try:
            return encode_jpeg(data, strict=True)
        except ValueError as error:
            extraneous_bytes = count_extraneous_bytes(error)
            if is_alignment(extraneous_bytes):
                with suppress(ValueError):
                    return encode_jpeg(data, strict=False)
            elif extraneous_bytes:
                for unpadded_data in iterate_unpadded_versions(data, extraneous_bytes, is_padded=picture.is_padded):
                    with suppress(ValueError):
                        return encode_jpeg(unpadded_data, strict=True)
            raise DecodeError(f"damaged ({error})") from error

    def _get_layout(self, coded_size: Size, picture: Picture, size: Size | None, is_video: bool) -> _Layout:
        orientation = picture.orientation
        key = (coded_size, orientation, picture.sample_aspect_ratio, size, is_video)
        if self._last_layout is None or self._last_layout[0] != key:
            validate_size(*coded_size)
            own_size = compute_stored_size(coded_size, picture.sample_aspect_ratio, self._short_side)
            own_size = orientation.apply_to_size(own_size)
            stored_size = size or own_size
            upright_size = fit_size(own_size, stored_size) if is_video else stored_size
            self._last_layout = key, _Layout(orientation.apply_to_size(upright_size), orientation, stored_size)
        return self._last_layout[1]

    def _encode_frame(self, frame: av.VideoFrame, layout: _Layout) -> EncodedFrame:
        if is_hdr(frame):
            return self._encode_rgbx(tone_map(frame, layout.scaled_size, self._rgb_reformatter), layout)
        if frame.colorspace == YCGCO_MATRIX:
            return self._encode_rgbx(convert_ycgco(frame, layout.scaled_size, self._rgb_reformatter), layout)
        if has_yuv_planes(frame):
            return self._encode_planes(self._plane_scaler.scale_frame(frame, layout.scaled_size), layout)
        rgbx_frame = self._rgb_reformatter.reformat(
            frame, *layout.scaled_size, "rgba", interpolation=_RGB_INTERPOLATION, threads=1
        )
        return self._encode_rgbx(rgbx_frame.to_ndarray().astype(np.uint8, copy=False), layout)

    def _can_store_unchanged(self, jpeg: bytes, size: Size, colorspace: str, layout: _Layout) -> bool:
        # Motion-JPEG may omit the Huffman tables, without which not every decoder reads a frame.
        is_standard = colorspace in ("YCbCr", "Gray") and _HUFFMAN_TABLE_MARKER in jpeg
        return self._as_jpeg and is_standard and layout == (size, UPRIGHT, size)

    def _store_unchanged(self, jpeg: bytes, size: Size, *, needs_check: bool) -> EncodedFrame:
        if not needs_check and not self._with_thumbnails:
            return EncodedFrame(jpeg, size, None)
        # Decoding at a fraction of the size is cheap, and still checks every code in the file.
        factor = get_reduction_factor(*size)
        min_width, min_height = (-(-side // factor) for side in size)
        thumbnail = simplejpeg.decode_jpeg(jpeg, "GRAY", min_width=min_width, min_height=min_height)[..., 0]
        return EncodedFrame(jpeg, size, thumbnail if self._with_thumbnails else None)

    def _transcode_jpeg(self, jpeg: bytes, size: Size, layout: _Layout, *, strict: bool) -> EncodedFrame:
        # The decoder averages blocks of 2, 4 or 8 pixels for less than the cost of decoding them all.
        factor = next((factor for factor in (8, 4, 2) if _can_reduce_exactly(size, factor, layout.scaled_size)), 1)
        width, height = (side // factor for side in size)
        if self._rgbx_buffer.size < width * height * 4:
            self._rgbx_buffer = allocate_frame_buffer(height, width)
        pixels = simplejpeg.decode_jpeg(
            jpeg, "RGBA", min_width=width, min_height=height, buffer=self._rgbx_buffer, strict=strict
        )
        if can_resize_bilinear((width, height), layout.scaled_size):
            return self._encode_rgbx(_get_resampler((0, 0, width, height), layout.scaled_size)(pixels), layout)
        return self._encode_frame(av.VideoFrame.from_numpy_buffer(pixels, "rgba"), layout)

    def _encode_rgbx(self, pixels: Pixels, layout: _Layout) -> EncodedFrame:
        if not self._as_jpeg:
            return self._encode_planes(_convert_to_planes(pixels), layout)
        pixels = np.ascontiguousarray(_pad(layout.orientation.apply(pixels), layout.stored_size, 0))
        jpeg = self._jpeg_encoder.encode_rgbx(pixels)
        return EncodedFrame(jpeg, layout.stored_size, _create_thumbnail(pixels) if self._with_thumbnails else None)

    def _encode_planes(self, planes: Sequence[Pixels], layout: _Layout) -> EncodedFrame:
        if layout.orientation != UPRIGHT:
            planes = [layout.orientation.apply(plane) for plane in planes]
        luma, blue, red = planes
        width, height = layout.stored_size
        if luma.shape != (height, width):
            luma, blue, red = _pad_planes(planes, layout.stored_size)
        thumbnail = _create_thumbnail(luma) if self._with_thumbnails else None
        if not self._as_jpeg:
            return EncodedFrame(pack_video_planes((luma, blue, red)), layout.stored_size, thumbnail)
        jpeg = self._jpeg_encoder.encode_planes(luma, blue, red)
        return EncodedFrame(jpeg, layout.stored_size, thumbnail)


def _can_reduce_exactly(size: Size, factor: int, min_size: Size) -> bool:
    # With a remainder, the last row or column would cover fewer pixels than the others, and shift the frame.
    return all(side % factor == 0 and side // factor >= min_side for side, min_side in zip(size, min_size, strict=True))


def _convert_to_planes(rgbx: Pixels) -> list[Any]:
    luma, red, blue = cv2.split(cv2.cvtColor(cv2.cvtColor(rgbx, cv2.COLOR_RGBA2RGB), cv2.COLOR_RGB2YCrCb))
    chroma_size = (luma.shape[1] + 1) // 2, (luma.shape[0] + 1) // 2
    return [luma, *(cv2.resize(plane, chroma_size, interpolation=cv2.INTER_AREA) for plane in (blue, red))]


def _pad(pixels: Pixels, size: Size, value: int, alignment: int = 1) -> Pixels:
    """Centre `pixels` in `size`, at offsets that are multiples of `alignment`."""
    width, height = size
    if pixels.shape[:2] == (height, width):
        return pixels
    padded = np.full((height, width, *pixels.shape[2:]), value, np.uint8)
    top = (height - pixels.shape[0]) // (2 * alignment) * alignment
    left = (width - pixels.shape[1]) // (2 * alignment) * alignment
    padded[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    return padded


def _pad_planes(planes: Sequence[Pixels], size: Size) -> list[Pixels]:
    luma, *chroma_planes = planes
    chroma_size = (size[0] + 1) // 2, (size[1] + 1) // 2
    return [_pad(luma, size, 0, alignment=2), *(_pad(plane, chroma_size, 128) for plane in chroma_planes)]


def _create_thumbnail(pixels: Pixels) -> Pixels:
    """Reduce a grey or RGBX frame by its reduction factor. Repeated halving is the cheapest exact way."""
    factor = get_reduction_factor(*pixels.shape[:2])
    thumbnail: NDArray[Any] = pixels if factor > 1 else pixels.copy()
    for _ in range(factor.bit_length() - 1):
        height = thumbnail.shape[0] // 2
        width = thumbnail.shape[1] // 2
        thumbnail = cv2.resize(thumbnail[: 2 * height, : 2 * width], (width, height), None, 0, 0, cv2.INTER_AREA)
    if thumbnail.ndim == 3:
        thumbnail = cv2.cvtColor(thumbnail, cv2.COLOR_RGBA2GRAY)
    return thumbnail


def _decode_image(data: bytes, codec: str) -> av.VideoFrame:
    decoder = av.CodecContext.create(codec, "r")
    assert isinstance(decoder, av.VideoCodecContext)
    decoder.thread_count = 1
    decoder.options = {"err_detect": "crccheck+explode", **DECODER_LIMITS}
    try:
        return (decoder.decode(av.Packet(data)) or decoder.decode(None))[0]
    except (av.FFmpegError, IndexError) as error:
        raise DecodeError(f"damaged or too large ({SIZE_LIMIT_MESSAGE})") from error
