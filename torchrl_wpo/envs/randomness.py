"""The global random generators, which users' environments draw from and reseed."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torchrl.checkpoint import GlobalRNGState


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


@contextmanager
def own_randomness(seed: int) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's generators, CUDA's too, and put them back afterwards."""
    generators = GlobalRNGState()
    state = generators.state_dict()
    try:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if "torch_cuda" in state:  # else the seed would wait for CUDA to start, and then stay
            torch.cuda.manual_seed_all(seed)
        yield
    finally:
        generators.load_state_dict(state)
