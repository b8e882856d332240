"""HeldActions and checking collected data."""
