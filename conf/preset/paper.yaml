# @package _global_
# WPO as Pfau et al. ran it, with the values of DeepMind's Acme. The manual lists the differences.
defaults:
  - override /policy: clipped
  - override /network: layer_norm

total_frames: 20000
algo:
  actor_hidden: [256, 256, 256]
  critic_hidden: [256, 256, 256]
  critic_normalization: layer
  normalize_observations: false
  lr: 3.0e-4
  tau: 0.01 # in place of a copy after every 100 updates
  batch_size: 256
  updates_per_step: 0.25 # each transition is drawn 64 times
  warmup_frames: 1000
  n_steps: 5
  actor_interval: 1
  replay_recency: 0
  averaging_steps: 0
  loss:
    num_qvalue_nets: 1
    ensemble: mean
    loss_function: l2
    entropy_bonus: false
    num_samples: 20
    bootstrap: max
    bootstrap_samples: 20
    # Acme weighs these by log 2 and 10,000, against a sum over the 20 samples.
    kl_mean_weight: 0.0347
    kl_scale_weight: 500
