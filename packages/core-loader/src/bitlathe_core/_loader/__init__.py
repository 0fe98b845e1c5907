"""Finds, checks and loads native libraries. Nothing here imports torch or writes a file."""
