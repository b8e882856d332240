# @package _global_
# The least time to a good policy, where frames are cheap. It also changes what auto chooses.
env:
  num_envs: 16
algo:
  preset: fast
  actor_hidden: [128, 128]
  critic_hidden: [128, 128]
  lr: 2.0e-3
  averaging_steps: 100
