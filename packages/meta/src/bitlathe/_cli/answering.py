"""What `generate`, `chat` and `serve` share: their options, and loading the model that answers."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

if TYPE_CHECKING:
    import torch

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


@contextmanager
def starting() -> Iterator[None]:
    """For imports and small files, which make a million objects that last as long as the process.

    The garbage collector would walk them again and again: for a second now, later in the middle of
    answers, and for another second at the exit.
    """
    gc.disable()
    try:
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


def check_generates(command: str, source: "ModelSource") -> None:
    if not source.kind.can_generate():
        raise ValueError(
            f"{command}: {source.name} is a {source.kind.__name__}, which does not generate text; "
            "name a language model"
        )


def load_model(source: "ModelSource", device: "torch.device", adapter: str | None) -> Any:
    import torch

    from bitlathe._cli.loading import load_quantized
    from bitlathe._models.adapters import attach_adapter, read_adapter

    config = None if adapter is None else read_adapter(adapter)
    # Kernels on a CPU compute in float32, so narrower activations would only add conversions.
    model = load_quantized(source, device, torch.float32 if device.type == "cpu" else None)
    return model if adapter is None else attach_adapter(model, adapter, config)
