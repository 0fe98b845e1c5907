"""Other tools' quantized checkpoints: GPTQ, AWQ, compressed-tensors, MLX and GGUF.

A reader turns a format's tensors into entries, which know their shapes and read their values
later. `finding` picks the reader, and `placing` fits its entries to a model.
"""
