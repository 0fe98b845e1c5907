"""Documents and records as model inputs, and evaluation on them."""
