"""Builds the kernels that the installed wheel ships, for the host shim.

Only two things in their text change: asm statements become calls to ptx.h, and `extern __shared__`
becomes a pointer. The constants of settings.h are variables here, set at each launch, so that one
program runs every specialisation.
"""

import re
from pathlib import Path

from simt.program import Program

from bitlathe_cuda._compiler import Variant, sources
from bitlathe_cuda._signatures import FILES

CONSTANTS = list(Variant("").constants())


def build(texts=None, flags=()):
    texts = dict(texts or sources())
    texts["settings.h"] = f"static int {', '.join(CONSTANTS)};"
    lines = ['#include "ptx.h"', f"struct Settings {{ int values[{len(CONSTANTS)}]; }};"]
    lines += ["template <class Arguments> Arguments taken_by(void (*)(Arguments));"]
    lines += [_with_includes(f"{file}.cu", texts) for file in FILES.values()]
    assign = " ".join(f"{name} = s.values[{i}];" for i, name in enumerate(CONSTANTS))
    for kernel in FILES:
        lines.append(
            f'SIMT_KERNEL("{kernel}", +[](Settings s, decltype(taken_by({kernel})) arguments) '
            f"{{ {assign} {kernel}(arguments); ptx::check_copies_landed(); }});"
        )
    # With constants as variables, the compiler cannot see that what is read has been set.
    flags = ["-fno-strict-aliasing", "-Wno-maybe-uninitialized", "-Wno-sign-compare", *flags]
    return Program("\n".join(lines), include=[Path(__file__).parent], flags=flags)


def _with_includes(name, texts):
    """Takes each file out of `texts`, so that it appears once."""
    text = texts.pop(name, "").replace("#pragma once", "")
    text = re.sub(r'\basm(?: volatile)?\(((?:"[^"]*"|[^";])*)\);', _as_call, text)
    text = re.sub(
        r"extern __shared__ (\w+) (\w+)\[\];", r"auto* \2 = (\1*)simt::shared_memory();", text
    )
    return re.sub(r'#include "(.*)"', lambda match: _with_includes(match[1], texts), text)


def _as_call(statement):
    template, _, constraints = statement[1].partition(":")
    mnemonic, _, operands = "".join(re.findall(r'"([^"]*)"', template)).rstrip(";").partition(" ")
    values = re.findall(r'"[=+]?[frlh]"\(([^()]*)\)', constraints)
    operands = re.sub(r"%(\d+)", lambda it: values[int(it[1])], re.sub(r"[][{}]", "", operands))
    return f"ptx::{mnemonic.replace('.', '_')}({operands});"
