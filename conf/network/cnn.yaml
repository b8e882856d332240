defaults:
  - auto
  - _self_

name: cnn # as auto, but any array of two to four dimensions is an image, however small
