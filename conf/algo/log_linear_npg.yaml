# @package _global_
defaults:
  - _on_policy
  - _self_

# Each wpo.if gives the value for an exact run, and then the one for a sampled run.
total_frames: ${wpo.if:${algo.exact},300,auto}
log_interval: ${wpo.if:${algo.exact},5,auto}
eval:
  interval: ${wpo.if:${algo.exact},1000,auto}
env:
  name: FrozenLake-v1
algo:
  name: log_linear_npg
  lr: 1.0e-2
  gae_lambda: 0.9
  exact: false # evaluate the policy from the MDP's table; frames then count iterations
  sampler: visited # every step, with GAE; or paper: one unbiased sample from each environment
  step_size: ${wpo.if:${algo.exact},100,1}
  schedule: ${wpo.if:${algo.exact},geometric,constant}
  backtrack: ${wpo.if:${algo.exact},false,true} # shrink a step whose measured KL passes max_kl
  critic_steps: 10
  features:
    name: auto # a FiniteMDPEnv's own if it has any; else one_hot, fourier, or the import path of f(observation_size, num_actions)
    size: 128 # of the Fourier features
    bandwidth: 2 # of theirs, in standard deviations of the observations
  loss: # keywords of NPGLoss
    max_kl: ${wpo.if:${algo.exact},null,0.001} # a larger or a constant step saturates the policy early
    ridge: ${wpo.if:${algo.exact},0,1.0e-4}
    entropy_coeff: 0.0
