# @package _global_
total_frames: 1200*envs
algo:
  frames_per_batch: 8*envs
  warmup_frames: 16*envs
  updates_per_step: 2/envs
  batch_size: 2048
