# @package _global_
# For hundreds or thousands of environments. "envs" stands for their number.
# Each algorithm's own values are in conf/_presets.
log_interval: 32*envs
checkpoint:
  interval: 1000*envs
