"""A file for each API. Each turns its body into a `Plan`, and the pieces into its response."""
