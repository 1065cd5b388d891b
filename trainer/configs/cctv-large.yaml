# The recipe of `cctv` with a larger backbone, larger frames and more epochs, for a GPU.
model: tsm
backbone: resnet50
dropout: 0.3
difference_seconds: 0.067
stack_differences: true
size: 224x384
crop: zoom
views: stretch
epochs: 15
batch_size: 8
optimiser: adamw
lr: 0.0001
weight_decay: 0.05
warmup_steps: 30
label_smoothing: 0.1
