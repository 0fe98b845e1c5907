"""bitlathe's backend for Apple GPUs."""
