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
    reasoning_effort: answering.REASONING_EFFORT = None,
    draft: answering.DRAFT = None,
    cache_size: answering.CACHE_SIZE = None,
    cache_bits: answering.CACHE_BITS = 16,
    threads: answering.THREADS = None,
    chat_template: answering.CHAT_TEMPLATE = None,
) -> None:
    """Talk with a model. When stdin is not a terminal, each of its lines is a message."""
    with answering.starting():
        from bitlathe._chat.conversation import Conversation
        from bitlathe._chat.planning import Options
        from bitlathe._cli import terminal
        from bitlathe._cli.devices import check_device, real_device
        from bitlathe._cli.output import note
        from bitlathe._models.sources import ModelSource

        sampling = {"top_p": top_p, "top_k": top_k, "repetition_penalty": repetition_penalty}
        sampling = answering.given_sampling("chat", temperature=temperature, **sampling)
        settings = answering.EngineOptions(
            "chat", context, draft, cache_size, cache_bits, threads, chat_template
        )
        check_device("chat", device)
        asked = given_settings(group_size, bits=bits)
        files = {"revision": revision, "filename": filename, "adapter": adapter}
        source = ModelSource("chat", model, asked, exact, **files)
        language_model = answering.LanguageModelSource(source, settings)
    prompter = language_model.planner.prompter
    conversation = Conversation(language_model.planner, system, reasoning_effort)
    conversation.plan("a", Options())  # tries the template and system prompt before the model loads
    engine = language_model.load(real_device("chat", device, source))

    has_failed = False
    for turn, question in enumerate(
        terminal.messages(prompter.most_characters, conversation.clear)
    ):
        options = Options(max_new_tokens, sampling | {"seed": seed + turn}, stop or ())
        try:
            with terminal.noting_interrupts() as is_interrupted:
                plan, dropped = conversation.plan(question, options)
                if dropped:
                    oldest = "turn was" if dropped == 1 else f"{dropped} turns were"
                    full = f"the context of {prompter.context} tokens is full"
                    note(f"{full}; the oldest {oldest} dropped")
                generation = engine.prepare(plan)
                terminal.show(engine.run(generation, is_interrupted))
        except (ValueError, MemoryError) as error:
            note(f"bitlathe: {error}")
            has_failed = True
            continue
        answer = generation.answer
        if answer.tokens:
            conversation.add(question, answer)
        if answer.finish == "length":
            note(terminal.cut_off(generation))
        note(terminal.speeds(generation) if answer.finish else "stopped")
    if has_failed and not terminal.is_interactive():
        raise typer.Exit(1)
