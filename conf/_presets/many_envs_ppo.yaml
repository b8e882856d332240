# @package _global_
total_frames: 3200*envs
algo:
  frames_per_batch: 32*envs
  batch_size: 4*envs
  epochs: 5
  lr: 1.0e-3
