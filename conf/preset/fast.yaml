# @package _global_
# The least time to a good policy, where frames are cheap. The sizes follow the number of copies.
env:
  num_envs: 16
algo:
  preset: fast
  actor_hidden: [128, 128]
  critic_hidden: [128, 128]
  critic_normalization: layer
  critic_bins: 48 # whole vectors of 16 numbers compile and run more quickly
  lr: 2.0e-3
  tau: 0.1
  actor_interval: 2
  averaging_steps: 100
