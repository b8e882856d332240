name: clipped # a diagonal Gaussian with no tanh, whose samples are clipped to the bounds
