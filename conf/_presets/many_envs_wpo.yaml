# @package _global_
total_frames: 1200*envs
algo:
  frames_per_batch: 8*envs
  warmup_frames: 16*envs
  updates_per_step: 2/envs
  n_steps: 3 # there are few updates for each frame, so a reward must travel far in each
  batch_size: 2048
