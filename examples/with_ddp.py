"""Plain DistributedDataParallel: torchrun --nproc-per-node 2 examples/with_ddp.py data/demo"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

from vidprep.loaders import ClipLoader

has_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpu else torch.device("cpu")
dist.init_process_group("nccl" if has_gpu else "gloo")

# No sampler is needed: the loaders read their rank from the process group.
train_loader, val_loader = (
    ClipLoader(sys.argv[1], split, 2, size=32, layout="CTHW", device=device) for split in ("train", "val")
)
model = nn.Sequential(
    nn.Conv3d(3, 8, 3), nn.AdaptiveMaxPool3d(1), nn.Flatten(), nn.Linear(8, len(train_loader.classes))
)
ddp_model = nn.parallel.DistributedDataParallel(model.to(device))
optimizer = torch.optim.SGD(model.parameters(), 0.01)

for epoch in range(2):
    for batch in train_loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(ddp_model(batch["video"]), batch["label"]).backward()
        optimizer.step()

    # Ranks can take different numbers of steps here, so use the unwrapped model, and reduce once at the end.
    correct_count = torch.zeros((), device=device)
    clip_count = torch.zeros((), device=device)
    with torch.no_grad():
        for batch in val_loader:
            correct_count += (model(batch["video"]).argmax(1) == batch["label"]).sum()
            clip_count += len(batch["id"])
    dist.all_reduce(correct_count)
    dist.all_reduce(clip_count)
    if dist.get_rank() == 0:
        print(f"Epoch {epoch}: {correct_count:.0f} of {clip_count:.0f} correct")

dist.barrier()  # Gloo can abort a process that exits immediately after a reduction.
dist.destroy_process_group()
