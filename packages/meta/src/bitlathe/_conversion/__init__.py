"""Tensors and settings on their way between a file and a model, rearranged before they are read.

The families describe their conversions with these, and `_formats` reads and writes the files.
"""
