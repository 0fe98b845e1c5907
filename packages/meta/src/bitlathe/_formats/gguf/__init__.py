"""GGUF files, as llama.cpp writes them. Each holds its model's config and tokenizer too."""
