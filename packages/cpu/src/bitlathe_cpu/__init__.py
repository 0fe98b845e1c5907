"""bitlathe's CPU backend."""
