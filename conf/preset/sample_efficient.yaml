# @package _global_
# The fewest frames to a good policy, where frames are costly. It takes four times the updates.
algo:
  preset: sample_efficient
  weight_decay: 0.01
