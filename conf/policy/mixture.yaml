name: mixture
num_components: 4
block_fisher: true # false estimates the whole Fisher matrix, at several times the cost
