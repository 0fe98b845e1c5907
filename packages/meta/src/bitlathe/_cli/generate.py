"""`bitlathe generate`"""

from typing import Annotated

from typer import Argument

from bitlathe._cli import answering
from bitlathe._cli.options import (
    BITS,
    DEVICE,
    EXACT,
    FILENAME,
    GROUP_SIZE,
    MODEL,
    REVISION,
    given_settings,
)


def generate(
    model: MODEL,
    prompt: Annotated[
        str, Argument(help="A message for a chat model, or text to continue; - reads stdin.")
    ],
    bits: BITS = None,
    group_size: GROUP_SIZE = None,
    max_new_tokens: answering.MAX_NEW_TOKENS = 256,
    temperature: answering.TEMPERATURE = 0,
    seed: answering.SEED = 0,
    device: DEVICE = None,
    exact: EXACT = False,
    filename: FILENAME = None,
    revision: REVISION = None,
    system: answering.SYSTEM = None,
    top_p: answering.TOP_P = None,
    top_k: answering.TOP_K = None,
    repetition_penalty: answering.REPETITION_PENALTY = None,
    stop: answering.STOP = None,
    adapter: answering.ADAPTER = None,
) -> None:
    """Answer a prompt with a quantized model, or with a float one that is quantized as it loads."""
    with answering.starting():
        from bitlathe._chat.answers import Request
        from bitlathe._chat.conversation import Conversation
        from bitlathe._chat.engine import Engine
        from bitlathe._chat.prompts import Prompter
        from bitlathe._cli import terminal
        from bitlathe._cli.devices import real_device
        from bitlathe._cli.output import note, write
        from bitlathe._engine.sampling import Sampling
        from bitlathe._models.sources import ModelSource

        sampling = answering.given_sampling(
            "generate",
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            repetition_penalty=repetition_penalty,
            seed=seed,
        )
        where = real_device("generate", device)
        asked = given_settings(group_size, bits=bits)
        source = ModelSource("generate", model, asked, exact, revision=revision, filename=filename)
        answering.check_generates("generate", source)
        prompter = Prompter(source.tokenizer(), source.config)
    if prompt == "-":
        prompt = terminal.read_all(prompter.most_characters)
    if prompter.tokenizer.chat_template or system is not None:
        tokens, _ = Conversation(prompter, system).prompt(prompt)
    else:
        tokens = prompter.text(prompt)
    engine = Engine(answering.load_model(source, where, adapter), prompter.tokenizer)
    request = Request(
        tokens,
        min(max_new_tokens, prompter.context - len(tokens)),
        Sampling.for_model(engine.model.generation_config, **sampling),
        stop or (),
    )
    answer = engine.run(request, write)
    write("\n")
    note(terminal.speeds(answer))
