"""Text in and out of a language model: templates, detokenizing, and `Engine`."""
