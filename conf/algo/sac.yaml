# @package _global_
env:
  num_envs: 4
algo:
  name: sac
  gamma: 0.99
  frames_per_batch: auto # steps of the policy, over all environments, between two rounds of updates
  warmup_frames: auto # before the first update
  search_frames: 0 # for this many frames, every other episode holds random actions; or auto
  updates_per_step: auto # for each step of the policy in one environment; it may be a fraction
  many_actions: 16 # from this many continuous dimensions, each auto suits a large task
  actor_interval: auto # the actor and α move in one of this many updates (in all, with a line search)
  batch_size: auto
  replay_size: 1000000
  replay_recency: auto # the k-th oldest row is drawn with weight k to this power; 0 is uniform
  n_steps: auto # of the return; fewer at the end of a batch or an episode
  lr: 1.0e-3
  lr_schedule: constant # or linear or cosine, to 0 at total_frames
  tau: auto # the targets' rate per update; auto gives batch-normalised critics no targets
  averaging_steps: 500 # evaluate and export the actor averaged over about this many steps; 0 is off
  normalize_observations: true
  actor_hidden: [256, 256]
  critic_hidden: [256, 256]
  critic_normalization: auto # none, layer, or batch (joint, with unit-norm weights)
  critic_bins: auto # of the categorical loss: 51, or with over 32 choices 1, which is a scalar
  squash_unbounded: true # draw an action that lacks a bound through a tanh too, and stretch it
  entropy_per_action: -1 # what loss.target_entropy=auto asks of each continuous dimension
  loss: # keywords of the loss; the trainer itself resolves categorical and alpha_init=auto
    num_qvalue_nets: 2
    loss_function: categorical # or l1, l2, smooth_l1
    entropy_bonus: true
    alpha_init: auto # a share of the returns' spread, and rescaled with it
    fixed_alpha: false
    target_entropy: auto # of actions scaled to [-1, 1]
    ensemble: auto # the critics' mean until an episode terminates, and then their min
    bootstrap: mean
    bootstrap_samples: 1
