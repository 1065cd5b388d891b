"""A contact sheet of the clips that a loader produces."""

import os
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import torch

from vidprep.dataset import Dataset, ensure_dataset
from vidprep.errors import UsageError, translate_os_errors
from vidprep.loaders.loader import Batch, ClipLoader
from vidprep.loaders.split_rows import select_split_rows
from vidprep.manifests import UNLABELLED, UNLABELLED_NAME
from vidprep.pixels import Pixels
from vidprep.preprocessing import Views
from vidprep.preprocessing.training_crops import CropFunction, TrainingCrop
from vidprep.preprocessing.validation import validate_integer

_DEFAULT_FILE_NAME = "preview.png"
_CAPTION_HEIGHT = 26


@translate_os_errors()
def write_preview(
    data: str | os.PathLike[str] | Dataset,
    *,
    output_path: str | os.PathLike[str] | None = None,
    split: str | Sequence[str] = "train",
    protocol: str | None = None,
    clips: int = 8,
    segments: int = 8,
    frames_per_segment: int = 1,
    frame_gap_seconds: float | None = None,
    size: int | tuple[int, int] = 224,
    seed: int = 0,
    train: bool | None = None,
    flip: bool | None = None,
    crop: str | TrainingCrop | CropFunction | None = None,
    num_views: int = 1,
    views: str | Views = "centre",
) -> Path:
    """Write a contact sheet of a loader's first batch, to check labels, crops and flips by eye.

    Each view of a clip is a row of frames, under a caption with the clip's label and id. This is `vidprep preview`.

    Args:
        data: A built dataset, as a path, a URL or a `Dataset`.
        output_path: The `.png` or `.jpg` file to write. The default is `preview.png` in the dataset's directory, or in
            the working directory if the dataset is remote.
        split: The split to load, a list of splits, or `"all"`.
        protocol: The protocol that defines the splits. By default, the dataset's default protocol.
        clips: The maximum number of clips.
        segments: The number of segments of each clip.
        frames_per_segment: The number of frames from each segment.
        frame_gap_seconds: The time between a segment's frames. By default, they are consecutive.
        size: The side of each frame, or its (height, width), in pixels.
        seed: The seed for the choice of training clips, frames, crops and flips.
        train: Whether to shuffle and augment. By default, true only for the `train` split alone.
        flip: Whether to mirror half of the training clips. By default, the dataset's setting.
        crop: The training crop, as for `ClipLoader`.
        num_views: The number of training views of each clip.
        views: The frames and crops for evaluation, as for `ClipLoader`.

    Returns:
        The path of the image.

    Raises:
        UsageError: An argument is invalid, the split is empty, or `output_path` is not writable.
        CorruptDataError: A stored clip is damaged.
        NetworkError: A remote dataset cannot be reached.
        ResourceError: The disk is full.
    """
    validate_integer("clips", clips, minimum=1)
    dataset = ensure_dataset(data)
    if output_path is not None:
        image_path = Path(output_path).expanduser()
    elif dataset.is_remote:
        image_path = Path(_DEFAULT_FILE_NAME)
    else:
        image_path = Path(dataset.path, _DEFAULT_FILE_NAME)
    if image_path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise UsageError(f"The output path is {image_path}, but must end in .png or .jpg.")

    selection = select_split_rows(dataset, split, protocol, train)
    batch_size = min(clips, len(selection.rows))
    loader = ClipLoader(
        dataset,
        split,
        batch_size,
        protocol=protocol,
        segments=segments,
        frames_per_segment=frames_per_segment,
        frame_gap_seconds=frame_gap_seconds,
        size=size,
        seed=seed,
        train=train,
        flip=flip,
        crop=crop,
        num_views=num_views,
        views=views,
        dtype=torch.uint8,
        backend="cpu",
    )
    sheet = _render_contact_sheet(next(iter(loader)), loader.classes)
    _, encoded_image = cv2.imencode(image_path.suffix, cv2.cvtColor(sheet, cv2.COLOR_RGB2BGR))
    image_path.write_bytes(encoded_image.tobytes())
    return image_path


def _render_contact_sheet(batch: Batch, classes: Sequence[str]) -> Pixels:
    """An RGB image of a uint8 batch."""
    rows = []
    for video, label, clip_id in zip(batch["video"].numpy(), batch["label"].tolist(), batch["id"], strict=True):
        views = video if video.ndim == 5 else video[np.newaxis]
        frames = np.vstack([np.hstack(view.transpose(0, 2, 3, 1)) for view in views])
        label_text = UNLABELLED_NAME if label == UNLABELLED else f"{label} {classes[label]}"
        rows += [_render_caption(f"{label_text}   {clip_id}", width=frames.shape[1]), frames]
    return np.vstack(rows)


def _render_caption(text: str, width: int) -> Pixels:
    caption = np.full((_CAPTION_HEIGHT, width, 3), 255, np.uint8)
    cv2.putText(caption, text.replace("\n", " "), (4, 19), cv2.FONT_HERSHEY_SIMPLEX, 0.55, (0, 0, 0), 1, cv2.LINE_AA)
    return caption
