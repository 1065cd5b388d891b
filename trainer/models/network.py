"""TSN: an image network that scores each frame, and the mean of those scores."""

from typing import Any

import torch
from torch import Tensor, nn

from vidprep.errors import UsageError
from vidprep.trainer.backbones import create_backbone


class SegmentNetwork(nn.Module):
    """From video [B, T, 3, H, W] to logits [B, classes], for any T, H and W. Subclasses add the temporal shift."""

    def __init__(self, backbone: str, num_classes: int, pretrained: bool, dropout: float) -> None:
        super().__init__()
        self.backbone: Any = create_backbone(backbone, pretrained)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(int(self.backbone.head_hidden_size), num_classes)
        nn.init.normal_(self.head.weight, std=0.001)
        nn.init.zeros_(self.head.bias)

    def extract_features(self, frames: Tensor, segments: int) -> Tensor:
        """From frames [B * T, 3, H, W] to features [B * T, C], where T is `segments`."""
        raise NotImplementedError

    def forward(self, video: Tensor) -> Tensor:
        if video.ndim != 5 or video.shape[2] != 3 or not video.is_floating_point():
            raise UsageError(f"The model takes floats of [B, T, 3, H, W], not {video.dtype} {list(video.shape)}.")
        segments = video.shape[1]
        features = self.extract_features(video.flatten(0, 1).contiguous(memory_format=torch.channels_last), segments)
        with torch.autocast(features.device.type, enabled=False):  # In bfloat16, logits would often be equal.
            frame_features = self.dropout(features.to(self.head.weight.dtype))
            logits: Tensor = self.head(frame_features.unflatten(0, (-1, segments)).mean(1))
        return logits
