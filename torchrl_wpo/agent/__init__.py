"""From a raw observation to an action in the environment's units."""
