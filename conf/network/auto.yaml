name: auto # a perceptron, behind a CNN for each image
channels: [32, 32, 32] # of each convolution
image_features: 64 # that the CNN gives for each image
random_shift: 0 # wpo and sac: move each replayed image by up to this many pixels; 4 suits 84×84
encoder: null # your own, as {_target_: IMPORT_PATH, KEYWORD: VALUE}
actor: null # likewise
critic: null # likewise
