# @package _global_
total_frames: 4000
env:
  num_envs: 4
algo:
  name: sac
  gamma: 0.99
  frames_per_batch: 100 # steps of the policy, over all environments, between two rounds of updates
  warmup_frames: 1000 # collected by the untrained policy, before the first update
  updates_per_step: 1
  batch_size: 256
  replay_size: 1000000
  n_steps: 3 # of the return; fewer at the end of a batch or an episode
  lr: 1.0e-3
  tau: 0.01
  normalize_observations: true
  actor_hidden: [256, 256]
  critic_hidden: [256, 256]
  critic_normalization: batch # none, layer, or batch (over a joint batch, with unit-norm weights)
  loss: # keywords of the loss
    num_qvalue_nets: 2
    loss_function: l2
    entropy_bonus: true
    alpha_init: 0.1
    fixed_alpha: false
    target_entropy: auto # of actions scaled to [-1, 1]
    ensemble: min
    bootstrap: mean
    bootstrap_samples: 1
