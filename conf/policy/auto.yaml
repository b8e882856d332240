name: auto # categorical for discrete actions, else gaussian
