# @package _global_
total_frames: 3200*envs
algo:
  frames_per_batch: 32*envs
  gae_lambda: 0.95
