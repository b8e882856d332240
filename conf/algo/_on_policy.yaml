# @package _global_
total_frames: 100000
env:
  num_envs: 20
algo:
  gamma: 0.99
  gae_lambda: 0.95
  frames_per_batch: 1000 # steps of the policy, over all environments, in each update
  normalize_observations: true
  critic_hidden: [64, 64]
  lr: 1.0e-3 # of Adam
