# @package _global_
defaults:
  - log_linear_npg
  - _self_

algo:
  name: q_npg
