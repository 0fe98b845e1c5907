"""Fails unless the named wheels' native modules load, and no installed backend is broken."""

import sys
from importlib import import_module

import bitlathe

for name in sys.argv[1:]:
    import_module(f"bitlathe_{name}._native")
if broken := [status for status in bitlathe.backends() if status.state == "broken"]:
    raise SystemExit("\n".join(f"{status.name}: {status.reason}" for status in broken))
