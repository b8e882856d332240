# Every key is in torchrl_wpo.yaml, so that a config.yaml of your own can extend it too.
defaults:
  - torchrl_wpo
  - _self_
