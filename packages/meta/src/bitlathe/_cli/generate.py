"""`bitlathe generate`"""

import math
import sys
from typing import Annotated

from typer import Argument, Option

from bitlathe._cli.options import (
    BITS,
    EXACT,
    FILENAME,
    GROUP_SIZE,
    MODEL,
    REVISION,
    group_size_from,
)


def generate(
    model: MODEL,
    prompt: Annotated[str, Argument(help="A message for a chat model, or text to continue.")],
    bits: BITS = None,
    group_size: GROUP_SIZE = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The longest answer.")] = 256,
    temperature: Annotated[float, Option(help="Sample at this temperature; 0 is greedy.")] = 0,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, help="The seed for sampling.")] = 0,
    device: Annotated[str | None, Option(help="By default the best one that is ready.")] = None,
    exact: EXACT = False,
    filename: FILENAME = None,
    revision: REVISION = None,
) -> None:
    """Answer a prompt with a quantized model, or with a float one that is quantized as it loads."""
    import torch

    from bitlathe._cli.sources import ModelSource, note, real_device
    from bitlathe._generation import encode, stream

    if not 0 <= temperature < math.inf:
        raise ValueError(f"generate: --temperature must be 0 or more, got {temperature}")
    where = real_device("generate", device)
    asked: dict[str, int | None] = {} if bits is None else {"bits": bits}
    asked |= group_size_from(group_size)
    source = ModelSource("generate", model, asked, exact, revision=revision, filename=filename)
    if not source.kind.can_generate():
        raise ValueError(
            f"generate: {model} is a {source.kind.__name__}, which does not generate text; "
            "name a language model"
        )
    tokenizer = source.tokenizer()
    tokens = encode(tokenizer, prompt)
    # Kernels on a CPU compute in float32, so narrower activations would only add conversions.
    network = source.load(where, torch.float32 if where.type == "cpu" else None)
    torch.manual_seed(seed)
    timing = stream(network, tokenizer, tokens, _write, max_new_tokens, temperature)
    _write("\n")
    note(str(timing))


def _write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
