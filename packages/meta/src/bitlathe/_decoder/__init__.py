"""Takes over a transformers model's `forward`, so that its own `generate` runs a native step."""
