"""What `generate`, `chat` and `serve` share: their options, and loading the model that answers."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from bitlathe._chat.text_engine import TextEngine
    from bitlathe._models.sources import ModelSource

_OWN = "  [default: the model's]"
SYSTEM = Annotated[str | None, Option(help="A system prompt.")]
MAX_NEW_TOKENS = Annotated[int, Option(min=1, help="The longest answer.")]
TEMPERATURE = Annotated[float, Option(help="Sample at this temperature; 0 is greedy.")]
TOP_P = Annotated[float | None, Option(help=f"Sample from this much of the probability.{_OWN}")]
TOP_K = Annotated[int | None, Option(help=f"Sample from this many tokens; 0 is all.{_OWN}")]
REPETITION_PENALTY = Annotated[float | None, Option(help=f"Above 1, it curbs repetition.{_OWN}")]
STOP = Annotated[list[str] | None, Option(help="A text that ends the answer; repeatable.")]
SEED = Annotated[int, Option(min=0, max=2**63 - 1, help="The seed for sampling.")]
ADAPTER = Annotated[str | None, Option(help="A PEFT adapter: a folder, or a name on the Hub.")]
CONTEXT = Annotated[
    int | None, Option(min=2, help=f"The most tokens of a prompt and its answer.{_OWN}")
]
REASONING_EFFORT = Annotated[
    str | None, Option(help=f"How long a model reasons: none, low, medium or high.{_OWN}")
]
DRAFT = Annotated[
    str | None,
    Option(help="A small model that guesses tokens, or none.  [default: guess without a model]"),
]
CACHE_SIZE = Annotated[
    str | None, Option(help="The KV cache, such as 4GB.  [default: a share of the free memory]")
]
CACHE_BITS = Annotated[int, Option(help="16, or 8 for a KV cache of half the size.")]
THREADS = Annotated[
    int | None, Option(min=1, max=1024, help="Threads on the CPU.  [default: torch's]")
]
CHAT_TEMPLATE = Annotated[
    Path | None, Option(help="A Jinja file, in place of the model's template.")
]


@contextmanager
def starting() -> Iterator[None]:
    """For imports and small files, which make a million objects that last as long as the process.

    The garbage collector would walk them again and again: for a second now, later in the middle of
    answers, and for another second at the exit.
    """
    from bitlathe._base.extras import require_transformers

    gc.disable()
    try:
        require_transformers()
        yield
        gc.freeze()
    finally:
        gc.enable()


def given_sampling(command: str, **options: Any) -> dict[str, Any]:
    """The sampling options that the user gave, checked before anything loads."""
    from bitlathe._cli.output import note
    from bitlathe._engine.sampling import Sampling

    try:
        Sampling.for_model(None, **options)
    except ValueError as error:  # it begins with the setting's name
        raise ValueError(f"{command}: --{str(error).replace('_', '-')}") from None
    if not options["temperature"] and (options["top_p"], options["top_k"]) != (None, None):
        note("--top-p and --top-k do nothing at a temperature of 0; give --temperature too")
    return options


@dataclass
class EngineOptions:
    """Making one checks the options, and sets the threads."""

    command: str
    context: int | None
    draft: str | None
    cache_size: str | None
    cache_bits: int
    threads: int | None
    chat_template: Path | None
    parallel: int = 1

    def __post_init__(self) -> None:
        import torch

        from bitlathe._base.sizes import parse_size

        if self.cache_bits not in (8, 16):
            raise ValueError(f"{self.command}: --cache-bits must be 16 or 8, got {self.cache_bits}")
        self.cache_bytes = None
        if self.cache_size is not None:
            self.cache_bytes = parse_size(f"{self.command}: --cache-size", self.cache_size)
        if self.threads:
            torch.set_num_threads(self.threads)


class LanguageModelSource:
    """A language model whose small files have been found good. Its weights load later."""

    def __init__(
        self, source: "ModelSource", options: EngineOptions, is_confined: bool = False
    ) -> None:
        from bitlathe._chat.planning import Planner
        from bitlathe._chat.prompts import Prompter

        _check_generates(options.command, source)
        tokenizer = source.tokenizer()
        if options.chat_template is not None:
            tokenizer.chat_template = read_text(options.chat_template)
        self._source, self._options = source, options
        self.planner: Planner = Planner(
            Prompter(tokenizer, source.config, options.context), is_confined
        )
        self._draft = None if options.draft in (None, "none") else self._open_draft(tokenizer)

    def load(self, device: "torch.device") -> "TextEngine":
        from bitlathe._chat.text_engine import TextEngine

        options, model = self._options, load_model(self._source, device)
        return TextEngine(
            model,
            self.planner,
            parallel=options.parallel,
            cache_size=options.cache_bytes,
            cache_bits=options.cache_bits,
            draft=options.draft if self._draft is None else load_model(self._draft, device),
        )

    def _open_draft(self, tokenizer: "PreTrainedTokenizerBase") -> "ModelSource":
        from bitlathe._models.sources import ModelSource

        command, name = self._options.command, str(self._options.draft)
        draft = ModelSource(command, name, {})
        _check_generates(command, draft)
        both = tokenizer, draft.tokenizer()
        # Added tokens may differ within a family, and a wrong guess costs only time.
        added = {token for each in both for token in each.added_tokens_decoder}
        ours, theirs = ({token: text for text, token in it.get_vocab().items()} for it in both)
        if different := [it for it in ours.keys() - added if theirs.get(it, ours[it]) != ours[it]]:
            token = min(different)
            raise ValueError(
                f"{command}: the draft {name} has other tokens than {self._source.name}: token "
                f"{token} is {theirs[token]!r} and not {ours[token]!r}; name a smaller model of "
                "the same family"
            )
        return draft


def _check_generates(command: str, source: "ModelSource") -> None:
    if not source.kind.can_generate() or source.kind.main_input_name != "input_ids":
        raise ValueError(
            f"{command}: {source.name} is a {source.kind.__name__}, which does not generate text "
            "from text; name a language model"
        )


def load_model(source: "ModelSource", device: "torch.device") -> "PreTrainedModel":
    import torch

    from bitlathe._cli.loading import load_quantized

    # Kernels on a CPU compute in float32, so narrower activations would only add conversions.
    dtype = torch.float32 if device.type == "cpu" else None
    model: PreTrainedModel = load_quantized(source, device, dtype)
    return model


def read_text(file: Path) -> str:
    from bitlathe._cli.output import note
    from bitlathe._data.encodings import decode

    with file.open("rb") as stream:
        text = "".join(decode(stream, str(file), note, lambda it: it.read()))
    if not text.strip():
        raise ValueError(f"{file} is empty")
    return text
