import av
import numpy as np
import pytest
from av.video.reformatter import ColorRange
from helpers import build_folder_dataset

from vidprep.media.ycgco import YCGCO_MATRIX


@pytest.mark.parametrize(("color_range", "black", "white"), [(ColorRange.MPEG, 16, 235), (ColorRange.JPEG, 0, 255)])
def test_ycgco_video_is_stored_in_its_true_colour(color_range, black, white, tmp_path):
    expected_colour = np.array([200, 60, 30])
    red, green, blue = black + expected_colour * (white - black) / 255
    samples = [green / 2 + (red + blue) / 4, green / 2 - (red + blue) / 4 + 128, (red - blue) / 2 + 128]
    planes = np.stack([np.full((48, 64), round(sample), np.uint8) for sample in samples])
    (tmp_path / "source/a").mkdir(parents=True)
    with av.open("source/a/clip.mp4", "w") as container:
        stream = container.add_stream("libx264", 10, width=64, height=48, pix_fmt="yuv444p")
        stream.codec_context.colorspace = YCGCO_MATRIX
        stream.codec_context.color_range = color_range
        for _ in range(3):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv444p")))
        container.mux(stream.encode())
    frames = build_folder_dataset("source").read_frames("a/clip")
    assert np.abs(frames - expected_colour).max() <= 4
