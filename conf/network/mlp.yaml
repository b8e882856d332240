name: mlp # a perceptron over every observation, with any image flattened
