# @package _global_
defaults:
  - _on_policy
  - _self_

algo:
  name: ppo
  actor_hidden: [64, 64]
  lr: 3.0e-4
  epochs: 10
  batch_size: auto
  center_values: true # the critic measures values from the returns' mean
  max_grad_norm: 0.5
  loss: # keywords of ClipPPOLoss
    clip_epsilon: 0.2
    entropy_coeff: 0
    normalize_advantage: true
