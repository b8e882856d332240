# @package _global_
defaults:
  - sac
  - _self_

algo:
  name: wpo
  step_size: 0.1 # the first that the line search tries
  line_search: # moves the actor in place of Adam; needs loss.fisher=parameters
    enabled: false
    shrink: 0.5 # each size that is tried, over the one before
    trials: 10 # if all fail, the actor stays as it was
