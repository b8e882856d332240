name: layer_norm # as mlp, with LayerNorm and tanh after the first layer, and ELU after the others
