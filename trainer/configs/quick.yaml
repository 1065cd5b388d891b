# A small P-TSM from ImageNet weights, for any dataset on a CPU.
model: ptsm
backbone: resnet18
size: 112
epochs: 6
batch_size: 8
# With SGD and batches this small, momentum amplifies each batch's class imbalance, and the logits oscillate.
optimiser: adamw
lr: 0.0001
weight_decay: 0.05
warmup_steps: 30
