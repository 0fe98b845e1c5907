"""Generates tokens for many sequences at once. It knows nothing of text.

request -> scheduler -> batch -> runner -> logits -> sampler -> tokens
"""
