"""`bitlathe eval`"""

import copy
import json
import math
from pathlib import Path
from typing import Annotated

from typer import Option

from bitlathe._cli.options import (
    AVERAGE_BITS,
    BITS,
    CALIBRATION_TOKENS,
    DEVICE,
    EXACT,
    FILENAME,
    GROUP_SIZE,
    HEAD_BITS,
    MODEL,
    REVISION,
    given_settings,
)


def evaluate(
    model: MODEL,
    text: Annotated[
        Path | None, Option(help="A file of text or JSON Lines.  [default: Python's manual]")
    ] = None,
    reference: Annotated[
        str | None, Option(help="The float original, unless MODEL was quantized from the Hub.")
    ] = None,
    tokens: Annotated[int, Option(min=2, help="How much of the text to use.")] = 4096,
    context: Annotated[int, Option(min=2, help="The tokens that the model sees at once.")] = 512,
    bits: BITS = None,
    average_bits: AVERAGE_BITS = None,
    group_size: GROUP_SIZE = None,
    head_bits: HEAD_BITS = None,
    calibration: Annotated[
        str | None, Option(help="For a float MODEL: self, none or a file.  [default: none]")
    ] = None,
    calibration_tokens: CALIBRATION_TOKENS = 8192,
    device: DEVICE = None,
    exact: EXACT = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the table.")] = False,
    filename: FILENAME = None,
    revision: REVISION = None,
) -> None:
    """Compare a quantized model with its float original. A float MODEL is quantized first."""
    import torch

    from bitlathe._cli import calibrating
    from bitlathe._cli.devices import real_device
    from bitlathe._cli.loading import load_float, load_quantized
    from bitlathe._cli.output import note, showing_progress
    from bitlathe._data import evaluation
    from bitlathe._data.documents import read_documents
    from bitlathe._models.calibrating import read_calibration, tokenize
    from bitlathe._models.converting import original_of
    from bitlathe._models.sources import ModelSource
    from bitlathe._quantizer.sampling import is_causal

    calibrating.check_budget("eval", bits, average_bits)
    where = real_device("eval", device)
    documents = [evaluation.default_text()] if text is None else read_documents(text, note)
    asked = given_settings(group_size, bits=bits, head_bits=head_bits)
    source = ModelSource("eval", model, asked, exact, revision=revision, filename=filename)
    if not is_causal(source.kind, source.config):
        raise ValueError(
            f"eval: {model} is a {source.kind.__name__}, which does not predict the next token of "
            "a text alone; name a causal language model"
        )
    source.check_is_float_for("eval", calibration, average_bits)
    original = original_of(source, reference, note)
    windows = tokenize("eval", original, documents, context, tokens)
    windows = [window for window in windows if window.numel() > 1]
    if not windows:
        raise ValueError("eval: the text must have at least 2 tokens; give a longer one")
    inputs = read_calibration(source, calibration or "none", calibration_tokens, note)

    dtype = torch.float32 if where.type == "cpu" else None
    floats = load_float(original, where, dtype)
    if source.is_quantized:
        network = load_quantized(source, where, dtype)
    else:
        # Quantizing replaces parameters and never writes to them, so the copy can share them.
        network = copy.deepcopy(floats, {id(tensor): tensor for tensor in floats.parameters()})
        calibrating.quantize_loaded(network, source, inputs, average_bits)
    with showing_progress():
        references = (evaluation.predict(floats, window) for window in windows)
        scores = evaluation.compare(network, windows, references)
    if as_json:
        print(json.dumps({k: v if math.isfinite(v) else None for k, v in scores._asdict().items()}))
        return
    print(f"tokens               {scores.tokens:,}")
    print(f"KL divergence        {scores.kl_divergence:.4g}")
    print(f"top-token agreement  {scores.top_token_agreement:.1%}")
    print(f"perplexity           {scores.perplexity:.2f} (float: {scores.float_perplexity:.2f})")
