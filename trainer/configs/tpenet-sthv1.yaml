# TPENet on Something-Something V1 with 8 frames, with the recipe of Zhou and Yi (2023): from ImageNet weights.
model: tpenet
segments: 8
sampling: tsm
views: square
epochs: 50
batch_size: 64
lr: 0.01
warmup_epochs: 5
