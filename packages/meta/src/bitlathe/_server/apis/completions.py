"""/v1/completions"""

from __future__ import annotations

from collections.abc import Iterator

from pydantic import Field
from starlette.responses import Response

from bitlathe._chat.answers import Json, Piece
from bitlathe._chat.generation import Generation
from bitlathe._chat.planning import Plan
from bitlathe._engine.sequence import Logprobs
from bitlathe._server import limits
from bitlathe._server.apis.choices import LOWEST_LOGPROB, Choices, Choosing, bounded
from bitlathe._server.apis.fields import Texts, each_text
from bitlathe._server.jobs import Job
from bitlathe._server.models import LanguageModel

_USUAL_TOKENS = 16
"""OpenAI's default here. A chat's is the rest of the context."""


class CompletionBody(Choosing):
    prompt: Texts
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    add_special_tokens: bool = True


async def create(model: LanguageModel, body: CompletionBody, job: Job) -> Response:
    def prepare() -> tuple[list[Plan], list[str]]:
        prompts, engine = each_text(body.prompt), model.engine
        if len(prompts) * body.n > limits.ITEMS:
            raise ValueError(f"there are too many choices; ask for {limits.ITEMS} at most")
        echoed = body.logprobs if body.echo else None
        options = body.choice_options(_USUAL_TOKENS, body.logprobs, echoed)
        plans = [engine.planner.text(each, options, body.add_special_tokens) for each in prompts]
        texts = [it if isinstance(it, str) else engine.vocabulary.decode(it) for it in prompts]
        if body.echo and sum(map(len, texts)) * body.n > 4 * limits.BODY_BYTES:
            raise ValueError(f"the echoes would have over {4 * limits.BODY_BYTES:,} characters")
        return bounded(plans, body), texts

    plans, texts = await job.prepare(prepare)
    return await _Choices(model, body, job, texts).respond(plans)


class _Choices(Choices):
    prefix, kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(
        self, model: LanguageModel, body: CompletionBody, job: Job, prompts: list[str]
    ) -> None:
        super().__init__(model, body, job)
        self._prompts, self._echoes, self._count = prompts, body.echo, body.logprobs
        self._offsets: dict[int, int] = {}

    def whole(self, index: int, generation: Generation) -> Json:
        choice = self._choice(index, generation, generation.answer.text)
        return choice | self.prompt_logprobs(generation)

    def part(self, index: int, generation: Generation, pieces: list[Piece]) -> Json:
        return self._choice(index, generation, "".join(piece.text for piece in pieces))

    def _choice(self, index: int, generation: Generation, text: str) -> Json:
        prompt, has_echo = (
            self._prompts[index // self._body.n],
            self._echoes and self.is_first(index),
        )
        # Harnesses drop an echo's last entry as the generated one, even if that was the end token.
        entries = self.new_logprobs(index, generation, with_end=self._echoes)
        logprobs = None
        if self._count is not None:
            tokens = [entry[0][0] for entry in entries]
            offsets = self._moved(tokens, self._offsets.get(index, len(prompt)))
            self._offsets[index] = offsets.pop()
            first: list[None] = []
            if has_echo:
                given = generation.plan.prompt
                entries, first = generation.sequence.prompt_logprobs + entries, [None]
                tokens, offsets = given + tokens, self._prompt_offsets(given, prompt) + offsets
            logprobs = {
                "tokens": [self.bytes_of(token).decode(errors="replace") for token in tokens],
                "token_logprobs": [*first, *(max(it[0][1], LOWEST_LOGPROB) for it in entries)],
                "top_logprobs": self._tops(first, entries, self._count),
                "text_offset": offsets,
            }
        text, finish = prompt + text if has_echo else text, generation.answer.finish
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish}

    def _tops(
        self, first: list[None], entries: list[Logprobs], count: int
    ) -> Iterator[Json | None]:
        yield from first
        for entry in entries:
            top: Json = {}
            for token, value in entry[: count + 1]:
                # Parts of characters must differ, to be the keys of one object.
                key = self.bytes_of(token).decode(errors="backslashreplace")
                top[key] = max(value, top.get(key, LOWEST_LOGPROB))
            yield top

    def _moved(self, tokens: list[int], start: int) -> list[int]:
        """Where each token starts, and where the last one ends, in characters."""
        offsets = [start]
        for token in tokens:
            offsets.append(offsets[-1] + sum(b & 0xC0 != 0x80 for b in self.bytes_of(token)))
        return offsets

    def _prompt_offsets(self, tokens: list[int], text: str) -> list[int]:
        """Counted from the end, since a tokenizer may put a token or a space before the text."""
        *offsets, end = self._moved(tokens, 0)
        return [max(0, offset - end + len(text)) for offset in offsets]
