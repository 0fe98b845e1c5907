"""The arguments that several commands share."""

from typing import Annotated, Any

from typer import Argument, Option

MODEL = Annotated[str, Argument(help="A folder, a GGUF file, or a name on the Hugging Face Hub.")]
FILENAME = Annotated[str | None, Option(help="The file to load, where there are several models.")]
REVISION = Annotated[str | None, Option(help="A branch, tag or commit on the Hub.")]
BITS = Annotated[
    int | None,
    Option(help="Bits per weight, from 1 to 8.  [default: 4 for a language model, else 8]"),
]
GROUP_SIZE = Annotated[
    str | None,
    Option(help="Inputs per scale: a multiple of 16, or none for a whole row.  [default: 64]"),
]
HEAD_BITS = Annotated[
    int | None, Option(help="For the embeddings and output head.  [default: at least 6]")
]
SCALE_BITS = Annotated[
    int | None, Option(help="16, or 8 for two-level scales, which are smaller.  [default: 16]")
]
AVERAGE_BITS = Annotated[
    float | None,
    Option(help="In place of --bits: a mean, such as 3.5, spent on the layers that need it most."),
]
CALIBRATION_TOKENS = Annotated[int, Option(min=1, help="How much of a calibration file to use.")]
EXACT = Annotated[bool, Option("--exact", help="Do not round the activations.")]
DEVICE = Annotated[str | None, Option(help="By default the best one that is ready.")]


def given_settings(group_size: str | None, **others: Any) -> dict[str, Any]:
    """Those keyword arguments of `bitlathe.quantize` for which the user gave an option."""
    given = {name: value for name, value in others.items() if value is not None}
    if group_size is None:
        return given
    try:
        return given | {"group_size": None if group_size.lower() == "none" else int(group_size)}
    except ValueError:
        raise ValueError(
            f"--group-size must be a multiple of 16 or none, got {group_size!r}"
        ) from None
