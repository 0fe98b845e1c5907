"""What embedding and reranking share: truncation on request, and batches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Literal, TypeVar

from pydantic import Field

from bitlathe._chat.prompts import CHARACTERS_PER_TOKEN, PromptTooLong
from bitlathe._chat.templates import encodable
from bitlathe._server.apis.fields import Body
from bitlathe._server.jobs import Job
from bitlathe._server.models import Encoder

_T = TypeVar("_T")
_BATCH_TOKENS = 2048
"""With padding. Other requests get a turn between batches."""

Inputs = dict[str, list[int]]


class Encoding(Body):
    truncate: bool = False
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["right"] = "right"
    truncation_direction: Literal["right", "Right"] = "right"
    add_special_tokens: Literal[True] = True

    def longest(self, model: Encoder) -> int | None:
        """The tokens to cut an input to, if that was asked. -1 is vLLM's for all that fit."""
        if (asked := self.truncate_prompt_tokens) is not None and asked > 0:
            return min(asked, model.context)
        return model.context if self.truncate or asked == -1 else None


def tokenized(
    model: Encoder, name: str, longest: int | None, text: str, second: str | None = None
) -> Inputs:
    """A text or a pair. Only as much is tokenized as could fit."""
    most = CHARACTERS_PER_TOKEN * model.context
    texts = [encodable(each[: most + 1]) for each in (text, second) if each is not None]
    with model.lock:  # truncation is a setting of the tokenizer
        found = model.prompter.tokenizer(*texts, truncation=bool(longest), max_length=longest)
    is_cut = not longest and max(map(len, texts)) > most
    check_length(model, name, len(found["input_ids"]), is_cut)
    model.prompter.check_tokens(name, found["input_ids"])
    return {key: found[key] for key in ("input_ids", "token_type_ids") if key in found}


def check_length(model: Encoder, name: str, count: int, is_cut: bool = False) -> None:
    if not count:
        raise ValueError(f"{name} is empty; give some text")
    if is_cut or count > model.context:
        size = f"over {CHARACTERS_PER_TOKEN * model.context:,} characters"
        raise PromptTooLong(
            f"{name} has {size if is_cut else f'{count} tokens'}, and the model takes "
            f"{model.context} tokens; shorten it, or set truncate to true"
        )


async def in_batches(
    job: Job, inputs: Sequence[Inputs], compute: Callable[[list[Inputs]], Iterable[_T]]
) -> list[_T]:
    results: dict[int, _T] = {}
    lengths = [len(each["input_ids"]) for each in inputs]
    for batch in _batches(lengths):
        found = await job.compute(partial(compute, [inputs[at] for at in batch]))
        results.update(zip(batch, found, strict=True))
    job.input_tokens = sum(lengths)
    return [results[at] for at in range(len(inputs))]


def _batches(lengths: list[int]) -> Iterator[list[int]]:
    """The places of inputs of about one length, so that little of a batch is padding."""
    order = sorted(range(len(lengths)), key=lambda at: -lengths[at])
    while order:
        count = max(1, _BATCH_TOKENS // lengths[order[0]])
        yield order[:count]
        order = order[count:]
