# TPENet on UCF-101, with the recipe of Zhou and Yi (2023). Their Kinetics weights were not published.
model: tpenet
init: required
segments: 16
sampling: tsm
views: square
epochs: 25
batch_size: 32
lr: 0.002
schedule: step
milestones: [10, 20]
partial_bn: true
