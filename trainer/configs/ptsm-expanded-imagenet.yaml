# P-TSM on the expanded violence set from ImageNet weights. This is not the paper's recipe.
model: ptsm
protocol: default
epochs: 20
batch_size: 8
lr: 0.002
warmup_steps: 30
