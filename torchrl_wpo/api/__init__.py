"""The Python interface: training a run, and loading its policy."""
