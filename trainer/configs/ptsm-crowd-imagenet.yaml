# P-TSM on Crowd Violence from ImageNet weights. This is not the paper's recipe.
model: ptsm
protocol: holdout
epochs: 30
batch_size: 8
lr: 0.002
warmup_steps: 30
