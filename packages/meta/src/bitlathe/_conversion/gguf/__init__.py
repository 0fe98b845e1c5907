"""The steps between transformers' models and llama.cpp's, each with its inverse."""
