# What `vidprep demo` trains. It needs no download.
model: tsm
backbone: resnet18
pretrained: false
segments: 6
size: 48
epochs: 11
batch_size: 16
optimiser: adamw
lr: 0.0005
dropout: 0
warmup_epochs: 1
