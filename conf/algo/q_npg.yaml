# @package _global_
defaults:
  - log_linear_npg
  - _self_

env:
  num_envs: 100
algo:
  name: q_npg
  gae_lambda: 0.95
  step_size: ${wpo.if:${algo.exact},100,0.3}
  lr: 1.0e-3
  critic_steps: 20
  backtrack: false
  loss:
    max_kl: null
    ridge: ${wpo.if:${algo.exact},0,1.0e-5}
