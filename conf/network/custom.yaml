defaults:
  - auto
  - _self_

name: custom # as auto, but network.encoder, network.actor or network.critic must be given
