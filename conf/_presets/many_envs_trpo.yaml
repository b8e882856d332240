# @package _global_
total_frames: 3200*envs
algo:
  frames_per_batch: 64*envs
  critic_steps: 10
  lr: 3.0e-3
  loss:
    fisher_fraction: 0.1
    damping: 0.1 # copies that began together show only one phase of an episode in a batch
