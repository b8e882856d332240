# @package _global_
defaults:
  - _on_policy
  - _self_

algo:
  name: ppo
  gae_lambda: auto
  actor_hidden: [auto, auto]
  critic_hidden: [auto, auto]
  critic_normalization: auto # layer, with ReLU; or none, with tanh
  lr: auto
  epochs: auto
  batch_size: auto
  max_grad_norm: 0.5
  loss: # add any other keyword of ClipPPOLoss, or the _target_ of another loss
    entropy_coeff: 0.0
    normalize_advantage: true
