# @package _global_
defaults:
  - _on_policy
  - _self_

algo:
  name: trpo
  gae_lambda: 0.97
  lr: 3.0e-3
  actor_hidden: [64, 64]
  critic_steps: 20 # of Adam, in each update
  critic_batch_size: 4096 # the most rows in each of them but the first; null is the whole batch
  center_values: true # the critic measures values from the returns' mean
  recent_share: 0.5 # states of earlier batches on which the KL is measured too, for each new one
  step_size: 1 # multiplies the loss's step
  schedule: constant # or geometric: the step size grows by 1/gamma in each update
  line_search:
    enabled: true
    shrink: 0.8 # each size that is tried, over the one before
    trials: 10 # if all fail, the actor stays as it was
  loss: # keywords of NPGLoss
    max_kl: auto # 0.01 for each entry of the action, up to 0.025
    damping: 0.1
    cg_iterations: 10
    fisher_fraction: auto
    fisher_samples: 16
    entropy_coeff: 0
    normalize_advantage: true
