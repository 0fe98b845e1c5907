"""A file for each family of models, with all that is particular to it.

`family` has the record that each fills in, and `registry` finds one. Neither imports transformers.
"""
