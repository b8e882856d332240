defaults:
  - lstm
  - _self_

name: gru
