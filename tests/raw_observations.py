"""An observation as an export takes it."""

import numpy as np


def arrays_by_name(observation, path=()):
    """Each array in an observation's dictionaries and tuples, under its dotted name."""
    if isinstance(observation, tuple):
        observation = dict(enumerate(observation))
    if not isinstance(observation, dict):
        return {".".join(path) or "observation": np.asarray(observation)}
    arrays = {}
    for key, inner in observation.items():
        arrays |= arrays_by_name(inner, (*path, str(key)))
    return arrays
