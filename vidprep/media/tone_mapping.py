"""Convert HDR frames to SDR. Without this, HLG and PQ look grey and desaturated.

The transfer functions are those of ITU-R BT.2100. The curve is the same for every frame and ignores the stream's
brightness metadata, so that a frame's pixels do not depend on where decoding started.
"""

import functools
from typing import Any

import av
import cv2
import numpy as np
from av.video.reformatter import ColorPrimaries, Colorspace, ColorTrc, Interpolation, VideoReformatter
from numpy.typing import NDArray

from vidprep.media.geometry import Size
from vidprep.media.planes import AREA_INTERPOLATION
from vidprep.pixels import Pixels

_HDR_TRANSFERS = (int(ColorTrc.SMPTE2084), int(ColorTrc.ARIB_STD_B67))
_UNSPECIFIED_MATRIX = 2
# Light is measured here in multiples of HDR's reference white (ITU-R BT.2408).
_REFERENCE_WHITE_NITS = 203
_HLG_DISPLAY_NITS = 1000
_HLG_SYSTEM_GAMMA = 1.2
# Light up to this level is unchanged. Everything brighter is compressed into the rest of SDR's range.
_KNEE = 0.6
_SDR_GAMMA = 2.4
_MAX_16_BIT = 65535

_BT2020_LUMINANCE = np.array([[0.2627, 0.6780, 0.0593]])
# From linear RGB with these primaries to linear RGB with those of BT.709.
_BT2020_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])
_GAMUT_MATRICES = {
    int(ColorPrimaries.BT709): np.eye(3),
    int(ColorPrimaries.SMPTE432): np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]]),
}


def is_hdr(frame: av.VideoFrame) -> bool:
    return frame.color_trc in _HDR_TRANSFERS


def tone_map(frame: av.VideoFrame, size: Size, reformatter: VideoReformatter) -> Pixels:
    """Scale an HDR frame to `size`, and return it as SDR in RGBX."""
    signal: NDArray[Any] = reformatter.reformat(
        frame,
        *size,
        "gbrp16le",  # The packed rgb48le gets wrong colours from FFmpeg when the height is not scaled.
        src_colorspace=Colorspace.BT2020 if frame.colorspace == _UNSPECIFIED_MATRIX else None,
        interpolation=AREA_INTERPOLATION | Interpolation.FULL_CHR_H_INT | Interpolation.FULL_CHR_H_INP,
        threads=1,
    ).to_ndarray()
    light: NDArray[Any] = _create_linear_table(frame.color_trc).take(signal)
    gain: NDArray[Any] | float = 1.0
    if frame.color_trc == ColorTrc.ARIB_STD_B67:  # HLG encodes the scene's light, and the display adds contrast.
        luminance = cv2.transform(light, _BT2020_LUMINANCE)
        gain = luminance ** (_HLG_SYSTEM_GAMMA - 1) * (_HLG_DISPLAY_NITS / _REFERENCE_WHITE_NITS)
    channels = cv2.split(cv2.transform(light, _GAMUT_MATRICES.get(frame.color_primaries, _BT2020_TO_BT709)))

    # One factor for all three channels keeps the hue. It is Reinhard's curve, applied above the knee.
    peak = cv2.max(cv2.max(channels[0], channels[1]), channels[2]) * gain
    peak = np.maximum(peak, np.float32(_KNEE))
    excess = peak - np.float32(_KNEE)
    compressed_peak = _KNEE + (1 - _KNEE) * excess / (excess + (1 - _KNEE))
    factor = compressed_peak / peak * gain
    levels: NDArray[Any] = cv2.merge(
        [cv2.multiply(channel, factor, scale=_MAX_16_BIT, dtype=cv2.CV_16U) for channel in channels]
    )
    return np.asarray(cv2.cvtColor(_create_gamma_table().take(levels), cv2.COLOR_RGB2RGBA), np.uint8)


@functools.cache
def _create_linear_table(transfer: int) -> NDArray[np.float32]:
    """From each 16-bit signal value to light: the display's for PQ, and the scene's from 0 to 1 for HLG."""
    signal = np.linspace(0, 1, _MAX_16_BIT + 1)
    if transfer == ColorTrc.SMPTE2084:
        root = signal ** (32 / 2523)
        nits = 10_000 * (np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
        return np.asarray(nits / _REFERENCE_WHITE_NITS, np.float32)
    logarithmic_part = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.asarray(np.where(signal <= 0.5, signal**2 / 3, logarithmic_part), np.float32)


@functools.cache
def _create_gamma_table() -> Pixels:
    """From 16-bit linear light to SDR's 8-bit signal (ITU-R BT.1886)."""
    return np.asarray(np.rint(255 * np.linspace(0, 1, _MAX_16_BIT + 1) ** (1 / _SDR_GAMMA)), np.uint8)
