# For a few hundred clips from fixed cameras, on a CPU. The model sees what moves in the whole frame, and not the scene.
model: tsm
backbone: mobilenetv3_large_100
dropout: 0.3
difference_seconds: 0.067
stack_differences: true
size: 128x224
crop: zoom
views: stretch
epochs: 8
batch_size: 8
optimiser: adamw
lr: 0.0004
weight_decay: 0.05
warmup_steps: 15
label_smoothing: 0.1
