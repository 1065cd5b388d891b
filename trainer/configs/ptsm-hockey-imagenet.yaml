# P-TSM on Hockey Fight from ImageNet weights. This is not the paper's recipe.
model: ptsm
protocol: paper
epochs: 6
batch_size: 8
lr: 0.002
warmup_steps: 30
