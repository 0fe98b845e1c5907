"""Generates tokens for many sequences at once. It knows nothing of text.

    request -> scheduler -> spans -> runner -> logits -> sampler -> tokens
                   |                   |
                   +------ state ------+

Start at `scheduler`. `native` runs a model's `plan` on `state` from the `pool`, and `fallback`
calls any transformers model. `prefixes` keeps states for later prompts, and `speculation` drafts.
"""
