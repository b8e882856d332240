# @package _global_
defaults:
  - sac
  - _self_

algo:
  name: wpo
  loss:
    num_samples: 1
    antithetic: false
    control_variate: false
    control_variate_shrinkage: 1 # the fit over all states counts as this many samples in each
    reweight: auto # the rate of the flow's second term; auto is 1 for discrete parts, else 0
    max_log_odds: 10 # the widest gap between logits that a discrete part is drawn towards
    target_entropy_weight: 0.3 # the discrete parts' target, as a share of their largest entropy
    velocity: identity # cube_root, power, radial, or the import path of a function
    velocity_exponent: 0.3333333333333333
    transport: latent
    fisher: distribution
    metric: fisher # or w2, for fisher=parameters
    fisher_samples: 128
    damping: null # 0.1 for a mixture's block Fisher matrix, else 0.001
    cg_iterations: 10
    kl_mean_weight: 0
    kl_scale_weight: 0
    kl_mean_bound: null
    kl_scale_bound: null
  step_size: 0.1 # the first that the line search tries
  line_search: # moves the actor in place of Adam; needs loss.fisher=parameters
    enabled: false
    shrink: 0.5 # each size that is tried, over the one before
    trials: 10 # if all fail, the actor stays as it was
