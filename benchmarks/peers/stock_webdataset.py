"""webdataset on vidprep's shards, with OpenCV decoding only the eight frames that it needs."""

import json
import random

import cv2
import numpy as np
import torch
import webdataset

from vidprep.preprocessing import FrameSize, MultiScaleCrop, sampling


def decode_training_clip(sample):
    cv2.setNumThreads(0)
    metadata = json.loads(sample["json"])
    data = np.frombuffer(sample["mjpeg"], np.uint8)
    offsets = metadata["frame_offsets"]
    flip = random.random() < 0.5
    frame = FrameSize(metadata["height"], metadata["width"])
    box = MultiScaleCrop().choose_box(frame, FrameSize(224, 224), (random.random(), random.random()))
    frames = []
    for frame_index in sampling.sample_random_frames(metadata["num_frames"], [random.random() for _ in range(8)]):
        frame = cv2.imdecode(data[offsets[frame_index] : offsets[frame_index + 1]], cv2.IMREAD_COLOR_RGB)
        frame = cv2.resize(frame[box.y : box.y + box.height, box.x : box.x + box.width], (224, 224))
        frames.append(cv2.flip(frame, 1) if flip else frame)
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)


def data_loader(urls, workers):
    clips = webdataset.WebDataset(urls, shardshuffle=len(urls)).shuffle(100, initial=16).map(decode_training_clip)
    return torch.utils.data.DataLoader(clips, 16, num_workers=workers, persistent_workers=True)
