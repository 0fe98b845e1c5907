"""`bitlathe bench`: our kernels beside their peers, taking turns in one run.

To race on another device, write a module like `cpu` and add it to `run.DEVICES`.
"""
