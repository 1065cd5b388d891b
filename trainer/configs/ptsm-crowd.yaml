# P-TSM on Crowd Violence, with the recipe of Zhang et al. (2022): from TSM's Kinetics weights.
model: ptsm
init: https://hanlab18.mit.edu/projects/tsm/models/TSM_kinetics_RGB_resnet50_shift8_blockres_avg_segment8_e50.pth
protocol: holdout
sampling: tsm
epochs: 100
batch_size: 8
lr: 0.001
schedule: decay
gamma: 0.9
clip_gradient: none
partial_bn: true
