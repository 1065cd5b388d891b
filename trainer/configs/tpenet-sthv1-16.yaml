# TPENet on Something-Something V1 with 16 frames, with the recipe of Zhou and Yi (2023): from ImageNet weights.
model: tpenet
segments: 16
sampling: tsm
views: square
epochs: 50
batch_size: 32
lr: 0.01
warmup_epochs: 5
