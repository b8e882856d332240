# @package _global_
defaults:
  - _on_policy
  - _self_

algo:
  name: trpo
  epochs: auto # the passes over each batch: 4, but 1 for trpo below 16 continuous actions
  # Each auto below follows the algorithm, the epochs and the number of actions.
  gae_lambda: auto
  lr: auto
  actor_hidden: [auto, auto]
  critic_hidden: [auto, auto]
  critic_normalization: auto # layer, with ReLU; or none, with tanh
  batch_size: auto # the most new rows in each natural step; null is the whole batch
  critic_steps: auto # of Adam, beside each natural step
  critic_batch_size: 4096 # the most rows in each of them but the first; null is the whole batch
  recent_share: auto # states of earlier batches on which the KL is measured too, for each new one
  step_size: 1 # multiplies the loss's step
  schedule: constant # or geometric: the step size grows by 1/gamma in each update
  line_search:
    enabled: true
    shrink: 0.8 # each size that is tried, over the one before
    trials: 10 # if all fail, the actor stays as it was
  loss: # add any other keyword of NPGLoss, or the _target_ of a subclass
    fisher: auto # exact or kfac; auto is kfac for npg
    regression: auto # npg fits the advantage on the actions' scores; auto does so for trpo on minibatches
    max_kl: auto # 0.003 for npg; for trpo, 0.01 for each entry of the action, up to 0.025, shared by a batch's steps
    fisher_fraction: auto
    entropy_coeff: 0.0
    normalize_advantage: true
