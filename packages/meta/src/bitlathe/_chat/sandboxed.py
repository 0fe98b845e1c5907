"""The program that `sandbox.py` starts. It answers each line of JSON with one.

It imports neither bitlathe nor torch, so that it starts quickly and stays small.
"""

from __future__ import annotations

import faulthandler
import json
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

_MOST_BYTES = 1 << 30
_STACK_BYTES = 1 << 19
"""Far less than the parent has, so that a grammar which fits here is safe there."""
_WAITING = 10
"""On a busy machine, a task may take this many times its share of the processor."""


def render(template: str, messages: list[Any], longest: int, variables: dict[str, Any]) -> str:
    """Of a prompt that is too long, only enough to show that."""
    from jinja2 import TemplateError
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        rendered: Any = render_jinja_template([messages], chat_template=template, **variables)
    except Exception as error:  # a template is a program, and may raise anything
        # Only a template's own `raise_exception` gives the base class.
        problem = "refuses these messages" if type(error) is TemplateError else "failed"
        cause = str(error)[:500] or type(error).__name__
        raise ValueError(f"the model's chat template {problem}: {cause}") from error
    return str(rendered[0][0][: longest + 1])


def check_grammar(grammar: str) -> None:
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(verbose_errors=False)
    with ThreadPoolExecutor(1) as thread:
        checked = thread.submit(LLMatcher.validate_grammar_with_warnings, grammar, limits=limits)
        is_error, messages = checked.result()
    if is_error:
        raise ValueError(messages[0])


def to_lark(grammar: str) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    return any_to_lark(grammar)


_TASKS: dict[str, tuple[Any, str]] = {
    "render": (render, "transformers.utils.chat_template_utils"),
    "check_grammar": (check_grammar, "llguidance"),
    "to_lark": (to_lark, "llguidance"),
}
"""Each with what it imports, which is not counted as its time."""


def _set_deadline(seconds: float) -> None:
    """Both timers end the process, even inside native code. 0 takes them back."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)
    faulthandler.cancel_dump_traceback_later()
    if seconds:
        faulthandler.dump_traceback_later(_WAITING * seconds, exit=True)


def _serve() -> None:
    here = Path(__file__).resolve().parent  # its files would hide libraries of their names
    sys.path[:] = [path for path in sys.path if Path(path).resolve() != here]
    sys.modules["torch"] = None  # type: ignore[assignment]
    threading.stack_size(_STACK_BYTES)
    if sys.platform != "win32":
        import resource

        with suppress(ValueError, OSError):  # a lower limit stands
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    for name in sys.argv[1:]:
        import_module(_TASKS[name][1])
    for line in sys.stdin.buffer:
        name, seconds, arguments = json.loads(line)
        task, module = _TASKS[name]
        try:
            import_module(module)
            _set_deadline(seconds)
            answer = [task(**arguments), None]
        except Exception as error:
            answer = [None, str(error)[:1000] or type(error).__name__]
        _set_deadline(0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()
