"""`bitlathe generate`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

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
    json_schema: Annotated[
        Path | None, Option(help="A file with the JSON schema that the answer must fit.")
    ] = None,
    context: answering.CONTEXT = None,
    reasoning_effort: answering.REASONING_EFFORT = None,
    draft: answering.DRAFT = None,
    cache_size: answering.CACHE_SIZE = None,
    cache_bits: answering.CACHE_BITS = 16,
    threads: answering.THREADS = None,
    chat_template: answering.CHAT_TEMPLATE = None,
) -> None:
    """Answer a prompt with a quantized model, or with a float one that is quantized as it loads."""
    with answering.starting():
        from bitlathe._chat.conversation import Conversation
        from bitlathe._chat.grammars import Format
        from bitlathe._chat.planning import Options
        from bitlathe._cli import terminal
        from bitlathe._cli.devices import check_device, real_device
        from bitlathe._cli.output import note
        from bitlathe._models.sources import ModelSource

        sampling = answering.given_sampling(
            "generate",
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            repetition_penalty=repetition_penalty,
            seed=seed,
        )
        settings = answering.EngineOptions(
            "generate", context, draft, cache_size, cache_bits, threads, chat_template
        )
        schema = None if json_schema is None else Format.of_schema(answering.read_text(json_schema))
        check_device("generate", device)
        asked = given_settings(group_size, bits=bits)
        files = {"revision": revision, "filename": filename, "adapter": adapter}
        source = ModelSource("generate", model, asked, exact, **files)
        language_model = answering.LanguageModelSource(source, settings)
    planner = language_model.planner
    if prompt == "-":
        prompt = terminal.read_all(planner.prompter.most_characters)
    options = Options(max_new_tokens, sampling, stop or (), format=schema)
    if planner.has_template or (system, reasoning_effort) != (None, None):
        plan, _ = Conversation(planner, system, reasoning_effort).plan(prompt, options)
    else:
        plan = planner.text(prompt, options)
    engine = language_model.load(real_device("generate", device, source))
    generation = engine.prepare(plan)
    terminal.show_plainly(engine.run(generation))
    if generation.answer.finish == "length" and schema:  # it is not JSON
        raise ValueError(f"generate: {terminal.cut_off(generation)}")
    if generation.answer.finish == "length" and generation.reasoning_tokens:
        note(terminal.cut_off(generation))
    note(terminal.speeds(generation))
