"""Holding and checking collected data."""
