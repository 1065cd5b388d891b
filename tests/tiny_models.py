"""Custom networks that train in a fraction of a second. tests/format1/last.pt fixes `tiny` and its layers' names."""

from torch import nn

# If set, it is called with the network and its logits in each training step, and its result replaces the logits.
training_hook = None


class TinyNetwork(nn.Module):
    def __init__(self, class_count, is_regularized):
        super().__init__()
        normalization = nn.BatchNorm2d if is_regularized else nn.Identity
        self.frames = nn.Sequential(
            nn.Conv2d(3, 8, 3), normalization(8), nn.ReLU(), nn.Conv2d(8, 8, 3), normalization(8)
        )
        self.classify = nn.Sequential(nn.Dropout(0.2 if is_regularized else 0), nn.Linear(8, class_count))

    def forward(self, video):
        frame_features = self.frames(video.flatten(0, 1)).mean((2, 3))
        logits = self.classify(frame_features.unflatten(0, video.shape[:2]).mean(1))
        if self.training and training_hook:
            return training_hook(self, logits)
        return logits


def tiny(num_classes):
    return TinyNetwork(num_classes, is_regularized=True)


def create_deterministic_network(num_classes, segments):
    """With no batch norm or dropout, the result does not depend on how a batch is partitioned."""
    assert segments == 3
    return TinyNetwork(num_classes, is_regularized=False)
