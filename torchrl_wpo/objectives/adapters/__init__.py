"""Inspecting and running users' networks: unusual layers, modes, chunks and fallbacks."""
