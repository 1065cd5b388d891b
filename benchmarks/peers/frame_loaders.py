"""Peer loaders of clips, 8 x 224 x 224 by default, from directories of JPEG frames."""

import random
import tempfile
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def mmaction2(clips, train, segments=8, accurate=False, size=224):
    """MMAction2's dataset class and transforms, for frame directories or videos.

    The resize before the crop is omitted: training does not need it, and stored frames have that size already.
    """
    import cv2
    from mmaction.datasets import RawframeDataset, VideoDataset
    from mmengine.logging import MMLogger
    from mmengine.registry import init_default_scope

    init_default_scope("mmaction")
    MMLogger.get_current_instance().setLevel("ERROR")
    cv2.setNumThreads(0)  # As its default configuration does.
    scales = (1, 0.875, 0.75, 0.66)
    augmentation = [
        dict(type="MultiScaleCrop", input_size=size, scales=scales, max_wh_scale_gap=1, num_fixed_crops=13),
        dict(type="Resize", scale=(size, size), keep_ratio=False),
        dict(type="Flip", flip_ratio=0.5),
    ]
    crop = dict(type="ThreeCrop", crop_size=256) if accurate else dict(type="CenterCrop", crop_size=size)
    sample = dict(type="SampleFrames", clip_len=1, num_clips=segments, test_mode=not train, twice_sample=accurate)
    if clips[0].is_file():
        dataset_class = VideoDataset
        decoding = [dict(type="DecordInit"), sample, dict(type="DecordDecode")]
        annotation_lines = [f"{clip} 0\n" for clip in clips]
    else:
        dataset_class = RawframeDataset
        decoding = [sample, dict(type="RawFrameDecode")]
        annotation_lines = [f"{clip} {len(list(clip.iterdir()))} 0\n" for clip in clips]
    cropping = augmentation if train else [crop]
    pipeline = [*decoding, *cropping, dict(type="FormatShape", input_format="NCHW"), dict(type="PackActionInputs")]
    with tempfile.NamedTemporaryFile("w") as annotation_file:
        annotation_file.writelines(annotation_lines)
        annotation_file.flush()
        return dataset_class(annotation_file.name, pipeline, test_mode=not train)


def stack_inputs(samples):
    return torch.utils.data.default_collate([sample["inputs"] for sample in samples])


class PilFrames(torch.utils.data.Dataset):
    """TSM's steps: Pillow opens, crops, resizes and flips each frame, and torch normalises them."""

    def __init__(self, directories, train):
        self.clips = [sorted(Path(directory).iterdir()) for directory in directories]
        self.train = train

    def __len__(self):
        return len(self.clips)

    def __getitem__(self, index):
        from vidprep.preprocessing import Box
        from vidprep.preprocessing.sampling import sample_segment_frames

        files = self.clips[index]
        frames = sample_training_frames(len(files)) if self.train else sample_segment_frames(len(files), 8)
        images = [Image.open(files[frame]).convert("RGB") for frame in frames]
        width, height = images[0].size
        if self.train:
            box = choose_training_box(width, height, 224)
        else:
            box = Box((width - 224) // 2, (height - 224) // 2, 224, 224)
        edges = box.x, box.y, box.x + box.width, box.y + box.height
        images = [image.crop(edges).resize((224, 224), Image.Resampling.BILINEAR) for image in images]
        if self.train and random.random() < 0.5:
            images = [image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for image in images]
        pixels = torch.from_numpy(np.concatenate(images, axis=2)).permute(2, 0, 1).contiguous()
        return pixels.float().div_(255).view(8, 3, 224, 224).sub_(MEAN).div_(STD)


class TorchcodecLoader:
    """Training batches from torchcodec's JPEG decoder and torch's uint8 resize, on threads, which beat processes."""

    def __init__(self, directories, workers, batch_size, size=224):
        self.clips = [sorted(map(str, Path(directory).iterdir())) for directory in directories]
        self.workers = workers
        self.batch_size = batch_size
        self.size = size
        torch.set_num_threads(1)

    def __iter__(self):
        clip_count = len(self.clips) - len(self.clips) % self.batch_size
        pending_batches = deque()
        with ThreadPoolExecutor(self.workers) as executor:
            for clips in batched(random.sample(self.clips, clip_count), self.batch_size):
                batch = torch.empty(len(clips), 8, 3, self.size, self.size, dtype=torch.uint8)
                pending_batches.append((batch, executor.map(self.load_clip, clips, batch)))
                if len(pending_batches) > 2:
                    yield self.wait_for_batch(*pending_batches.popleft())
            for batch, results in pending_batches:
                yield self.wait_for_batch(batch, results)

    def wait_for_batch(self, batch, results):
        list(results)
        return batch

    def load_clip(self, files, out):
        from torchcodec.decoders import decode_jpeg

        images = decode_jpeg([files[frame] for frame in sample_training_frames(len(files))])
        _, frame_height, frame_width = images[0].shape
        x, y, width, height = choose_training_box(frame_width, frame_height, self.size)
        # The vectorised resize needs channels-last memory, which is also the decoder's.
        crops = torch.stack([image.permute(1, 2, 0)[y : y + height, x : x + width] for image in images])
        needs_antialiasing = max(width, height) >= 2 * self.size  # vidprep's rule.
        video = torch.nn.functional.interpolate(
            crops.permute(0, 3, 1, 2), self.size, mode="bilinear", antialias=needs_antialiasing
        )
        out.copy_(video)
        if random.random() < 0.5:
            out.copy_(out.flip(3))


def sample_training_frames(frame_count):
    from vidprep.preprocessing.sampling import sample_random_frames

    return sample_random_frames(frame_count, [random.random() for _ in range(8)], like_tsm=True)


def choose_training_box(width, height, size):
    from vidprep.preprocessing import FrameSize, MultiScaleCrop

    draws = random.random(), random.random()
    return MultiScaleCrop().choose_box(FrameSize(height, width), FrameSize(size, size), draws)


def create_data_loader(kind, clips, train, workers, batch_size=16, **options):
    if kind == "torchcodec":
        return TorchcodecLoader(clips, workers, batch_size, **options)
    is_mmaction2 = kind == "mmaction2"
    return DataLoader(
        mmaction2(clips, train, **options) if is_mmaction2 else PilFrames(clips, train),
        batch_size,
        shuffle=train,
        drop_last=train,
        num_workers=workers,
        persistent_workers=True,
        multiprocessing_context="fork",  # Other start methods import torch again in each worker.
        pin_memory=torch.cuda.is_available(),
        collate_fn=stack_inputs if is_mmaction2 else None,
    )
