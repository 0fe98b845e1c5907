"""`bitlathe chat`"""

import typer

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


def chat(
    model: MODEL,
    system: answering.SYSTEM = None,
    max_new_tokens: answering.MAX_NEW_TOKENS = 1024,
    context: answering.CONTEXT = None,
    temperature: answering.TEMPERATURE = 0,
    top_p: answering.TOP_P = None,
    top_k: answering.TOP_K = None,
    repetition_penalty: answering.REPETITION_PENALTY = None,
    seed: answering.SEED = 0,
    stop: answering.STOP = None,
    adapter: answering.ADAPTER = None,
    bits: BITS = None,
    group_size: GROUP_SIZE = None,
    device: DEVICE = None,
    exact: EXACT = False,
    filename: FILENAME = None,
    revision: REVISION = None,
) -> None:
    """Talk with a model. When stdin is not a terminal, each of its lines is a message."""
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

        options = {"top_p": top_p, "top_k": top_k, "repetition_penalty": repetition_penalty}
        options = answering.given_sampling("chat", temperature=temperature, **options)
        where = real_device("chat", device)
        asked = given_settings(group_size, bits=bits)
        source = ModelSource("chat", model, asked, exact, revision=revision, filename=filename)
        answering.check_generates("chat", source)
        prompter = Prompter(source.tokenizer(), source.config, context)
    conversation = Conversation(prompter, system)
    conversation.prompt("a")  # tries the template and the system prompt before the model loads
    engine = Engine(answering.load_model(source, where, adapter), prompter.tokenizer)

    has_failed = False
    for turn, question in enumerate(
        terminal.messages(prompter.most_characters, conversation.clear)
    ):
        with terminal.noting_interrupts() as is_interrupted:
            try:
                tokens, dropped = conversation.prompt(question, max_new_tokens)
            except ValueError as error:
                note(f"bitlathe: {error}")
                has_failed = True
                continue
            if dropped:
                oldest = "turn was" if dropped == 1 else f"{dropped} turns were"
                note(
                    f"the context of {prompter.context} tokens is full; the oldest {oldest} dropped"
                )
            most = min(max_new_tokens, prompter.context - len(tokens))
            sampling = Sampling.for_model(
                engine.model.generation_config, **options, seed=seed + turn
            )
            answer = engine.run(Request(tokens, most, sampling, stop or ()), write, is_interrupted)
            write("\n")
            if answer.tokens:
                conversation.add(question, answer.text)
            if answer.finish == "length":
                limit = "--max-new-tokens" if most == max_new_tokens else "the end of the context"
                note(f"the answer was cut off by {limit}")
            note("stopped" if answer.is_cancelled else terminal.speeds(answer))
    if has_failed and not terminal.is_interactive():
        raise typer.Exit(1)
