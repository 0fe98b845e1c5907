"""The parts of a saved model: a folder of safetensors files, and what its config says."""
