"""The code that the DSL compiles. It is imported only when a kernel is not in the cache.

The DSL reads annotations as objects, so these modules do not postpone them.
"""
