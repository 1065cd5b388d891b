# TPENet on HMDB-51 from ImageNet weights, with the paper's recipe otherwise.
model: tpenet
segments: 16
sampling: tsm
views: square
epochs: 25
batch_size: 32
lr: 0.002
schedule: step
milestones: [10, 20]
partial_bn: true
