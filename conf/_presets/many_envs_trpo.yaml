# @package _global_
total_frames: 3200*envs
algo:
  epochs: 1
  frames_per_batch: 64*envs
  critic_steps: 10
  gae_lambda: 0.98
  loss:
    fisher_fraction: 0.1
    max_kl: 0.01 # copies that began together show only one phase of an episode in a batch
