"""`bitlathe.Engine`"""

from __future__ import annotations

import inspect
import operator
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, overload

from bitlathe._base.extras import require_transformers
from bitlathe._base.sizes import parse_size
from bitlathe._chat.answers import Answer, Piece

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from bitlathe._chat.generation import Generation
    from bitlathe._chat.planning import Options, Plan

Messages = Sequence[Mapping[str, Any]]


class Stream(Iterator[Piece]):
    """An answer's pieces as they come. `answer` holds all that has come so far."""

    def __init__(self, answer: Answer, pieces: Generator[Piece, None, None]) -> None:
        self.answer, self._pieces = answer, pieces

    def __next__(self) -> Piece:
        return next(self._pieces)

    def close(self) -> None:
        """Stops the answer. Dropping the stream does so too."""
        self._pieces.close()


class Engine:
    """Generates text from a transformers model, in batches and with a cache that outlives a call.

        engine = bitlathe.Engine(model, tokenizer)
        engine.chat([{"role": "user", "content": "Hi"}]).text

    Threads may share one engine, and their answers then share its steps.

    Args:
        draft: A small model with the same tokens, or "none". By default it drafts without one.
        context: The most tokens of a prompt and its answer. By default the model's.
        parallel: The most answers in one batch.
        cache_size: Bytes, or a text such as "4GB". By default a share of the free memory.
        cache_bits: 16 or 8.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        draft: PreTrainedModel | Literal["none"] | None = None,
        context: int | None = None,
        parallel: int = 16,
        cache_size: int | str | None = None,
        cache_bits: int = 16,
    ) -> None:
        require_transformers()
        from transformers import PreTrainedTokenizerBase

        from bitlathe._chat.planning import Planner
        from bitlathe._chat.prompts import Prompter
        from bitlathe._chat.text_engine import TextEngine

        if not (hasattr(model, "can_generate") and model.can_generate()):
            raise TypeError(f"Engine: model must be one that generates text, got {_kind(model)}")
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise TypeError(f"Engine: tokenizer must be transformers', got {_kind(tokenizer)}")
        _check_count("parallel", parallel, 1)
        _check_count("context", 2 if context is None else context, 2)
        if isinstance(cache_size, str):
            cache_size = parse_size("cache_size", cache_size)
        _check_count("cache_size", 1 if cache_size is None else cache_size, 1)
        self._planner = Planner(Prompter(tokenizer, model.config, context))
        settings = {"parallel": parallel, "cache_size": cache_size, "cache_bits": cache_bits}
        self._new_engine = lambda: TextEngine(model, self._planner, draft=draft, **settings)
        self._engine = self._new_engine()
        self._lock = threading.Lock()
        self._in_flight: set[Generation] = set()

    @overload
    def generate(
        self, prompts: Any, *, stream: Literal[False] = False, **options: Any
    ) -> list[Answer]: ...

    @overload
    def generate(self, prompts: Any, *, stream: Literal[True], **options: Any) -> Stream: ...

    def generate(
        self, prompts: Any, *, stream: bool = False, **options: Any
    ) -> list[Answer] | Stream:
        """An answer for each prompt: a text or its tokens to continue, or messages to answer.

        `options` are `max_new_tokens`, `temperature`, `top_k`, `top_p`, `min_p`,
        `repetition_penalty`, `seed`, `stop`, `prediction`, and one of `json_schema`, `regex` and
        `grammar`. With `stream`, the result is the pieces of one prompt's answer.
        """
        from bitlathe._chat.planning import Chat

        asked = _options("generate", options)
        plans = []
        is_many = isinstance(prompts, Iterable) and not isinstance(prompts, str | Mapping)
        for prompt in prompts if is_many else [prompts]:
            if isinstance(prompt, str):
                plans.append(self._planner.text(prompt, asked))
            elif isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
                plans.append(self._planner.chat(Chat(prompt), asked))
            else:
                plans.append(self._planner.text(_tokens(prompt), asked))
        if stream and len(plans) != 1:
            raise ValueError(f"generate: a stream takes one prompt, got {len(plans)}")
        return self._stream(plans[0]) if stream else self._answers(plans)

    @overload
    def chat(
        self, messages: Messages, *, stream: Literal[False] = False, **options: Any
    ) -> Answer: ...

    @overload
    def chat(self, messages: Messages, *, stream: Literal[True], **options: Any) -> Stream: ...

    def chat(
        self,
        messages: Messages,
        *,
        tools: Sequence[Mapping[str, Any] | Callable[..., object]] = (),
        tool_choice: str | Mapping[str, Any] = "auto",
        reasoning_effort: str | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        stream: bool = False,
        **options: Any,
    ) -> Answer | Stream:
        """The next answer of a conversation, or with `stream` its pieces.

        Messages, tools and `tool_choice` are in OpenAI's form. A tool may also be a function with
        type hints and a docstring, and `tool_choice` a tool's name. `options` are `generate`'s.
        """
        from transformers.utils.chat_template_utils import get_json_schema

        from bitlathe._chat.planning import Chat

        if isinstance(tool_choice, str) and tool_choice not in ("auto", "none", "required"):
            tool_choice = {"type": "function", "function": {"name": tool_choice}}
        chat = Chat(
            messages,
            [get_json_schema(tool) if callable(tool) else tool for tool in tools or ()],
            tool_choice,
            reasoning_effort=reasoning_effort,
            variables=chat_template_kwargs or {},
            continues=continue_final_message,
        )
        plan = self._planner.chat(chat, _options("chat", options))
        return self._stream(plan) if stream else self._answers([plan])[0]

    def _answers(self, plans: list[Plan]) -> list[Answer]:
        generations = [self._engine.prepare(plan, index) for index, plan in enumerate(plans)]
        for _ in self._run(generations):
            pass
        return [generation.answer for generation in generations]

    def _stream(self, plan: Plan) -> Stream:
        generation = self._engine.prepare(plan)
        return Stream(generation.answer, self._watched(self._run([generation])))

    def _watched(self, pieces: Generator[Piece, None, None]) -> Generator[Piece, None, None]:
        """Between two pieces, their reader may move or replace the weights that a step reads."""
        with closing(pieces):
            for piece in pieces:
                yield piece
                with self._lock:
                    self._engine.scheduler.refresh(quickly=True)

    def _run(self, generations: list[Generation]) -> Generator[Piece, None, None]:
        """Whichever thread lacks tokens takes the next step, for all."""
        try:
            with self._lock:
                self._engine.scheduler.refresh()
                self._in_flight.update(generations)
                for generation in generations:
                    self._engine.scheduler.add(generation.sequence)
            waiting = generations
            while waiting := [each for each in waiting if not each.answer.finish]:
                with self._lock:
                    if not any(each.has_news for each in waiting):
                        self._step()
                for generation in waiting:
                    yield from generation.read()
        finally:
            for generation in generations:
                generation.cancel()
                self._in_flight.discard(generation)

    def _step(self) -> None:
        try:
            self._engine.scheduler.step()
        except BaseException:  # such as Ctrl-C, which may leave the cache half written
            for generation in list(self._in_flight):
                # Also one that has finished, since its last token may not have been delivered.
                generation.sequence.fail(InterruptedError("the engine's step was interrupted"))
            self._engine = self._new_engine()
            raise


def _options(method: str, given: dict[str, Any]) -> Options:
    if unknown := given.keys() - inspect.signature(_known_options).parameters.keys():
        legal = ", ".join(inspect.signature(_known_options).parameters)
        raise TypeError(f"{method}: there is no option {min(unknown)!r}; there are {legal}")
    return _known_options(**given)


def _known_options(
    max_new_tokens: int | None = 1024,
    temperature: float = 0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    stop: str | Sequence[str] | None = None,
    prediction: str = "",
    json_schema: Any = None,
    regex: str | None = None,
    grammar: str | None = None,
) -> Options:
    from bitlathe._chat.grammars import Format
    from bitlathe._chat.planning import Options

    for name, count in {"max_new_tokens": max_new_tokens, "top_k": top_k, "seed": seed}.items():
        _check_count(name, count or 0, 0)
    stop = () if stop is None else stop
    stop = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(text, str) for text in (*stop, prediction)):
        raise TypeError("stop and prediction take strings")
    formats = [Format.of_schema(json_schema), Format("regex", regex), Format("grammar", grammar)]
    formats = [each for each in formats if each.value is not None]
    if len(formats) > 1:
        raise ValueError("give only one of json_schema, regex and grammar")
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    sampling |= {"repetition_penalty": repetition_penalty, "seed": seed}
    for name, number in sampling.items():
        if not isinstance(number, Real | None):
            raise TypeError(f"{name} must be a number, got {_kind(number)}")
    format = formats[0] if formats else None
    return Options(max_new_tokens, sampling, stop, format=format, prediction=prediction)


def _tokens(prompt: Any) -> list[int]:
    try:
        return list(map(operator.index, prompt))
    except TypeError:
        raise TypeError(
            "generate: prompts must be a text, or a list of texts, of lists of tokens or of lists "
            f"of messages; got {_kind(prompt)} among them"
        ) from None


def _check_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {_kind(value)}")
    if value < least:
        raise ValueError(f"{name} must be {least} or more, got {value}")


def _kind(value: object) -> str:
    return type(value).__name__
