"""A real model behind a real server, which is short of memory."""

import re
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from server.running import serving

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMS = "a story", "a poem", "a letter", "a speech", "a report", "a riddle", "a song", "a recipe"
TOPICS = "rain", "trains", "bees", "bread", "Rome", "chess", "the sea", "winter"


def test_64_clients_get_the_answers_that_they_would_get_alone(tmp_path):
    def ask(seed, request):
        (choice,) = server.client.chat.completions.create(
            model=NAME,
            messages=[{"role": "user", "content": "Write {} about {}.".format(*request)}],
            max_tokens=100,
            seed=seed,
            temperature=seed % 4 / 3,
            logprobs=True,
            extra_body={"ignore_eos": True},
        ).choices
        return choice.message.content, [token.logprob for token in choice.logprobs.content]

    requests = list(product(FORMS, TOPICS))
    options = "--bits=4", "--cache-size=40MB", "--parallel=32", "--queue=64"
    with serving(NAME, tmp_path / "log", *options) as server:
        with ThreadPoolExecutor(len(requests)) as pool:
            together = list(pool.map(ask, range(64), requests))
        metrics = server.exchange("/metrics")[1]
        assert together == list(map(ask, range(64), requests))
    assert float(re.search(r"^bitlathe_preemptions_total (\S+)", metrics, re.M)[1]) > 0
    assert len({text for text, _ in together}) == 64
