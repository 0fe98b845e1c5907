"""The arguments that several commands share."""

from typing import Annotated

from typer import Argument, Option

MODEL = Annotated[str, Argument(help="A folder, a GGUF file, or a name on the Hugging Face Hub.")]
FILENAME = Annotated[str | None, Option(help="The file to load, where there are several models.")]
REVISION = Annotated[str | None, Option(help="A branch, tag or commit on the Hub.")]
BITS = Annotated[int | None, Option(help="Bits per weight, from 1 to 8.  [default: 4]")]
GROUP_SIZE = Annotated[
    str | None,
    Option(help="Inputs per scale: a multiple of 16, or none for a whole row.  [default: 64]"),
]
HEAD_BITS = Annotated[
    int | None, Option(help="For the embeddings and output head.  [default: at least 6]")
]
AVERAGE_BITS = Annotated[
    float | None,
    Option(help="In place of --bits: a mean, such as 3.5, spent on the layers that need it most."),
]
CALIBRATION_TOKENS = Annotated[int, Option(min=1, help="How much of a calibration file to use.")]
EXACT = Annotated[bool, Option("--exact", help="Do not round the activations.")]


def group_size_from(text: str | None) -> dict[str, int | None]:
    """The keyword argument that --group-size stands for, if it was given."""
    if text is None:
        return {}
    try:
        return {"group_size": None if text.lower() == "none" else int(text)}
    except ValueError:
        raise ValueError(f"--group-size must be a multiple of 16 or none, got {text!r}") from None
