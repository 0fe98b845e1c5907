"""Guessing tokens, so that one step can check several. A guess never changes an answer."""
