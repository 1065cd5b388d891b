"""Lightning: python examples/with_lightning.py data/demo [DEVICES [CHECKPOINT]]"""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from vidprep.loaders import ClipLoader


class Classifier(lightning.LightningModule):
    def __init__(self, class_count):
        super().__init__()
        self.net = nn.Sequential(nn.Conv3d(3, 8, 3), nn.AdaptiveMaxPool3d(1), nn.Flatten(), nn.Linear(8, class_count))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch["video"]), batch["label"])

    # Ranks can take different numbers of validation steps, so the counts are reduced only at the end.
    def on_validation_epoch_start(self):
        self.correct_count = torch.zeros((), device=self.device)
        self.clip_count = torch.zeros((), device=self.device)

    def validation_step(self, batch):
        self.correct_count += (self.net(batch["video"]).argmax(1) == batch["label"]).sum()
        self.clip_count += len(batch["id"])

    def on_validation_epoch_end(self):
        correct_count = self.trainer.strategy.reduce(self.correct_count, reduce_op="sum")
        clip_count = self.trainer.strategy.reduce(self.clip_count, reduce_op="sum")
        self.print(f"Epoch {self.current_epoch}: {correct_count:.0f} of {clip_count:.0f} correct")


lightning.seed_everything(0)
train_loader, val_loader = (ClipLoader(sys.argv[1], split, 2, size=32, layout="CTHW") for split in ("train", "val"))
# Lightning puts the loader's state in each checkpoint, so one from mid-epoch resumes at the next batch.
checkpoint_callback = ModelCheckpoint("checkpoints", "{step}", every_n_train_steps=2, save_top_k=-1)
device_count = int(sys.argv[2]) if len(sys.argv) > 2 else 1
checkpoint_path = sys.argv[3] if len(sys.argv) > 3 else None
trainer = lightning.Trainer(
    max_epochs=2, devices=device_count, callbacks=[checkpoint_callback], num_sanity_val_steps=0, logger=False
)
trainer.fit(Classifier(len(train_loader.classes)), train_loader, val_loader, ckpt_path=checkpoint_path)
