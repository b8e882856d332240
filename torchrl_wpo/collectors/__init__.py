"""Gathering experience, for training and for evaluation."""
