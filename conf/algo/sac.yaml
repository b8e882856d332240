# @package _global_
env:
  num_envs: 4
algo:
  name: sac
  preset: null # preset=NAME sets it, and the sizes that are auto follow it
  gamma: 0.99
  frames_per_batch: auto # steps of the policy, over all environments, between two rounds of updates
  warmup_frames: auto # before the first update
  search_frames: 0 # for this many frames, every other episode holds random actions; or auto
  updates_per_step: auto # for each step of the policy in one environment; it may be a fraction
  many_actions: 16 # from this many continuous dimensions, each auto suits a large task
  actor_interval: auto # the actor and α move in one of this many updates (in all, with a line search)
  batch_size: auto
  replay: null # any TorchRL buffer, in the same form as the optimizer below
  replay_size: 1000000
  replay_recency: auto # the k-th oldest row is drawn with weight k to this power; 0 is uniform; terminal is 1 once an episode terminates
  hindsight: auto # relabel goals, if the task has achieved_goal, desired_goal and compute_reward
  n_steps: auto # of the return; fewer at the end of a batch or an episode
  lr: 1.0e-3
  optimizer: null # in place of Adam, as {_target_: IMPORT_PATH, KEYWORD: VALUE}
  lr_schedule: constant # or linear or cosine, to 0 at total_frames
  weight_decay: 0 # of the critics' matrices, as in AdamW
  tau: auto # the targets' rate per update; auto gives batch-normalised critics no targets
  averaging_steps: 500 # evaluate and export the actor averaged over about this many steps; 0 is off
  normalize_observations: true
  actor_hidden: [256, 256]
  critic_hidden: [256, 256]
  critic_normalization: auto # none, layer, or batch (joint, with unit-norm weights)
  critic_bins: auto # of the categorical loss: about 50, or with over 32 choices 1, which is a scalar
  entropy_per_action: -1 # what loss.target_entropy=auto asks of each continuous dimension
  loss: # add any other keyword of the loss, or the _target_ of your own
    num_qvalue_nets: 2
    loss_function: categorical # or l1, l2, smooth_l1
    alpha_init: auto # a share of the returns' spread, and rescaled with it
    target_entropy: auto # of actions scaled to [-1, 1]
    ensemble: auto # the critics' mean until an episode terminates, and then their min
