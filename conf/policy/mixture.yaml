name: mixture
num_components: 4
max_odds: 50 # the largest ratio between two components' weights
max_scale_ratio: 4 # and between their scales
block_fisher: true # false estimates the whole Fisher matrix, at several times the cost
