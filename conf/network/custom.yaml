defaults:
  - auto
  - _self_

name: custom # as auto, but network.encoder or network.critic must be given
