# @package _global_
env:
  num_envs: 20
algo:
  preset: null # preset=NAME sets it, and the sizes that are auto follow it
  gamma: 0.99
  gae_lambda: 0.95
  frames_per_batch: auto # steps of the policy, over all environments, in each update
  normalize_observations: true
  critic_hidden: [64, 64]
  lr: 1.0e-3 # of Adam
  optimizer: null # in place of Adam, as {_target_: IMPORT_PATH, KEYWORD: VALUE}
  lr_schedule: constant # or linear or cosine, to 0 at total_frames
