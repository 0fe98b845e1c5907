"""`bitlathe serve`"""

import ipaddress
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated

from typer import Argument, Option

from bitlathe._cli import answering
from bitlathe._cli.options import (
    BITS,
    DEVICE,
    EXACT,
    FILENAME,
    GROUP_SIZE,
    REVISION,
    given_settings,
)


def serve(
    models: Annotated[
        list[str],
        Argument(
            metavar="MODEL...",
            help="A language model, embedders and rerankers. --adapter, --bits, --context, "
            "--filename, --group-size and --revision are for the first.",
        ),
    ],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None,
        Option(envvar="BITLATHE_API_KEY", help="The key that clients must send."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        Option(help="A web page that may use the server, such as https://example.com; repeatable."),
    ] = None,
    context: answering.CONTEXT = None,
    parallel: Annotated[int, Option(min=1, help="The most answers in one batch.")] = 16,
    queue: Annotated[int, Option(min=0, help="How many more may wait; the rest get 429.")] = 64,
    adapter: answering.ADAPTER = None,
    bits: BITS = None,
    group_size: GROUP_SIZE = None,
    device: DEVICE = None,
    exact: EXACT = False,
    filename: FILENAME = None,
    revision: REVISION = None,
    draft: answering.DRAFT = None,
    cache_size: answering.CACHE_SIZE = None,
    cache_bits: answering.CACHE_BITS = 16,
    threads: answering.THREADS = None,
    chat_template: answering.CHAT_TEMPLATE = None,
) -> None:
    """Serve models to OpenAI's and Anthropic's clients."""
    from bitlathe._base.extras import require_server

    require_server()
    from bitlathe._base.memory import size_text
    from bitlathe._chat import sandbox
    from bitlathe._cli.devices import check_device, real_device
    from bitlathe._cli.output import note
    from bitlathe._models.sources import ModelSource
    from bitlathe._server import process
    from bitlathe._server.access import Access
    from bitlathe._server.app import make_app
    from bitlathe._server.jobs import Jobs
    from bitlathe._server.models import LanguageModel, Served, generates, open_encoder
    from bitlathe._server.worker import Worker

    access = Access(api_key, allow_origin or (), host)
    settings = answering.EngineOptions(
        "serve", context, draft, cache_size, cache_bits, threads, chat_template, parallel
    )
    check_device("serve", device)
    asked = given_settings(group_size, bits=bits)
    if len(set(models)) < len(models):
        raise ValueError("serve: a model is named twice")

    def opened(source: ModelSource, is_first: bool) -> Callable[[], Served]:
        """Checks a model's small files, and returns what loads the rest."""
        longest = context if is_first else None
        if not generates(source):
            load = partial(answering.load_model, source, where)
            return open_encoder(source, longest, load)
        options = replace(settings, context=longest)
        language_model = answering.LanguageModelSource(source, options, is_confined=True)
        if language_model.planner.has_template:
            sandbox.start()
        return lambda: LanguageModel(source.name, language_model.load(where))

    with process.bind(host, port) as listener:
        if api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            note(f"warning: anyone who can reach {host} can use this model; set --api-key")
        with answering.starting():
            files = {"revision": revision, "filename": filename, "adapter": adapter}
            sources = [ModelSource("serve", models[0], asked, exact, **files)]
            sources += [ModelSource("serve", name, {}, exact) for name in models[1:]]
            _check_language_models([it.name for it in sources if generates(it)], settings)
            where = real_device("serve", device, next(filter(generates, sources), None))
            loaders = [opened(it, it is sources[0]) for it in sources]
            # The language model comes last, since its cache takes a share of what is then free.
            order = sorted(range(len(sources)), key=lambda at: generates(sources[at]))
        loaded = {at: loaders[at]() for at in order}
        served, last = [loaded[at] for at in sorted(loaded)], loaded[order[-1]]
        scheduler = last.engine.scheduler if isinstance(last, LanguageModel) else None
        if scheduler is not None:
            stats = scheduler.stats()
            note(f"the cache of {size_text(stats.cache_bytes)} holds {stats.cache_tokens:,} tokens")
        jobs = Jobs(Worker(scheduler), parallel, queue)
        app = make_app(served, jobs, access)
        process.run(app, jobs, listener, lambda url: note(f"serving {', '.join(models)} at {url}"))


def _check_language_models(names: list[str], options: answering.EngineOptions) -> None:
    if len(names) > 1:
        raise ValueError(
            f"serve: {names[0]} and {names[1]} both generate text; give each a server of its own"
        )
    if not names and (options.draft, options.cache_size, options.chat_template) != (None,) * 3:
        raise ValueError("serve: --draft, --cache-size and --chat-template need a language model")
