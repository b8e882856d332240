# @package _global_
# K-FAC steps on minibatches, each sized by KL, with no line search.
# For a fixed step, set loss.max_kl=null and step_size.
defaults:
  - trpo
  - _self_

algo:
  name: npg
  line_search:
    enabled: false
