# @package _global_
defaults:
  - many_envs_trpo
