"""Accelerate: accelerate launch examples/with_accelerate.py data/demo"""

import sys

import torch
from accelerate import Accelerator
from torch import nn

from vidprep.loaders import ClipLoader

accelerator = Accelerator()
options = {"size": 32, "layout": "CTHW", "device": accelerator.device}
train_loader, val_loader = (ClipLoader(sys.argv[1], split, 2, **options) for split in ("train", "val"))
model = nn.Sequential(
    nn.Conv3d(3, 8, 3), nn.AdaptiveMaxPool3d(1), nn.Flatten(), nn.Linear(8, len(train_loader.classes))
)

# The loaders already divide each epoch among the ranks, so do not pass them to prepare().
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
accelerator.register_for_checkpointing(train_loader)  # save_state and load_state now include its position.

for epoch in range(2):
    for batch in train_loader:
        optimizer.zero_grad()
        accelerator.backward(nn.functional.cross_entropy(model(batch["video"]), batch["label"]))
        optimizer.step()

    # Ranks can take different numbers of steps here, so use the unwrapped model, and reduce once at the end.
    unwrapped_model = accelerator.unwrap_model(model)
    correct_count = torch.zeros((), device=accelerator.device)
    clip_count = torch.zeros((), device=accelerator.device)
    with torch.no_grad():
        for batch in val_loader:
            correct_count += (unwrapped_model(batch["video"]).argmax(1) == batch["label"]).sum()
            clip_count += len(batch["id"])
    correct_count, clip_count = accelerator.reduce((correct_count, clip_count), "sum")
    accelerator.print(f"Epoch {epoch}: {correct_count:.0f} of {clip_count:.0f} correct")

accelerator.wait_for_everyone()
accelerator.end_training()
