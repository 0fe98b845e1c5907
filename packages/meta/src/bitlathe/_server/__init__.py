"""`bitlathe serve`: OpenAI's and Anthropic's APIs over a few models.

The models run on the main thread (`worker`), whose pool of torch threads loading has already made.
HTTP runs on a second thread (`process`, `app`), which also turns tokens into text. A few more parse
bodies and make prompts. Each request's work is a `Job`, and each API is a file in `apis/`.
"""
