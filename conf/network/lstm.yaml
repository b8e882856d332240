defaults:
  - auto
  - _self_

name: lstm # as auto, with a memory of the episode so far
memory_size: 64 # the units of the recurrent layer
sequence_length: 24 # the most steps back through which an update learns what to remember
