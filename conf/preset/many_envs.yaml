# @package _global_
# For hundreds or thousands of environments. "envs" stands for their number.
algo:
  preset: many_envs
log_interval: 32*envs
checkpoint:
  interval: 1000*envs
