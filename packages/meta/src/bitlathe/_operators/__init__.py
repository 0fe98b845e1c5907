"""The operators that users call, a module for each.

Each checks its arguments and goes straight to a kernel when it can, and through a torch operator
when a compiler, a tracer or autograd must see the call.
"""
