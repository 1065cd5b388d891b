# P-TSM on RWF-2000 from ImageNet weights. This is not the paper's recipe.
model: ptsm
protocol: official
epochs: 20
batch_size: 8
lr: 0.002
warmup_steps: 30
