"""The server's sizes and deadlines. Each lies well above what an agent needs."""

BODY_BYTES = 8 << 20
BODY_BRACKETS = 250_000
"""Each may become an object, and parsing holds the interpreter until it is done."""
ALL_BODIES_BYTES = 128 << 20
SMALL_BODY_BYTES = 256 << 10
"""Such a body is taken even while `ALL_BODIES_BYTES` of others are being read."""
CONNECTIONS = 1000

MESSAGES = 8192
ITEMS = 2048
"""Of tools, prompts, choices, inputs to embed, documents to rank and biased tokens, each."""
CHOICES_OF_A_PROMPT = 128
METADATA_PAIRS, METADATA_CHARACTERS = 64, 2048
"""A response echoes it, so it is held while the request waits."""
LOGPROBS = 1 << 18
"""In one response that is not streamed."""

REQUEST_SECONDS = 30.0
"""For a request's headers, and again for its body."""
UNREAD_SECONDS = 30.0
"""How long in all one response may wait for its client to read."""
KEEP_ALIVE_SECONDS = 75
"""Longer than clients keep an idle connection, or they may send on one just as it is closed."""
PING_SECONDS = 10.0
"""A silent stream gets a comment this often, so that nothing on its way gives up."""
PROGRESS_SECONDS = 1800.0
"""For a request's next token, with its time in the queue and its prompt."""
STUCK_SECONDS = 120.0
"""A step that takes longer fails /health."""
GRACE_SECONDS = 3
"""After a signal, for the answers in flight. Container runtimes kill after ten."""
