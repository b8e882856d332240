name: custom
head: null # the import path of f(action_dim), which gives a module that has in_features
distribution: null # the import path of a Distribution over actions in [-1, 1]
parameters: null # the names under which it takes the head's outputs
block_fisher: true # if the distribution is our Gaussian mixture
