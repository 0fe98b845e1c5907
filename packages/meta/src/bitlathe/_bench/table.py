"""Results as text: a Markdown table for each shape and row count."""

from __future__ import annotations

from bitlathe._bench.results import FORK, Cell, Results, Timing

_FIGURES = {"lead": "lead", "lead_without_ik": "without ik", "share_of_limit": "of limit"}


def render(results: Results) -> str:
    lines = [results.title]
    if rate := results.limits.get("bytes_per_second"):
        lines.append(f"Memory reads at {rate / 1e9:.1f} GB/s.")
    if rate := results.limits.get("multiply_adds_per_second"):
        lines.append(f"The int8 rate is {rate / 1e9:.0f} billion multiply-adds a second.")
    for (n, k, rows), cells in results.races().items():
        lines += ["", f"{n} x {k}, {rows} row{'s' * (rows != 1)}, in microseconds", ""]
        lines += _align(_rows(results, cells))
    if results.mul:
        lines += ["", "torch.mul, in microseconds", "", *_align(_mul_rows(results))]

    notes = [f"{family} was not raced; {remedy}" for family, remedy in results.missing.items()]
    declined: dict[str, set[str]] = {}
    for cell in results.cells:
        for name, reason in cell.declined.items():
            declined.setdefault(f"at {cell.n} x {cell.k}: {reason}", set()).add(name)
    notes += [f"{', '.join(sorted(names))} declined {why}" for why, names in declined.items()]
    return "\n".join([*lines, "", *notes] if notes else lines)


def _rows(results: Results, cells: list[Cell]) -> list[list[str]]:
    families = results.families
    means = results.figures(cells)
    shown = [name for name, mean in means.items() if mean is not None]
    if FORK not in families and "lead_without_ik" in shown:
        shown.remove("lead_without_ik")

    def figures(of: list[Cell]) -> list[str]:
        values = results.figures(of)
        return [_figure(name, values[name]) for name in shown]

    rows = [["bits", "bitlathe", "spread", *families, *(_FIGURES[name] for name in shown)]]
    for cell in cells:
        ours = [_microseconds(cell.ours), f"{cell.ours.spread:.0%}"]
        peers = [cell.fastest_of(family) for family in families]
        theirs = [f"{peer.kernel} {_microseconds(peer):>7}" if peer else "" for peer in peers]
        rows.append([str(cell.bits), *ours, *theirs, *figures([cell])])
    if len(cells) > 1 and shown:
        rows.append(["geomean", "", "", *[""] * len(families), *figures(cells)])
    return rows


def _mul_rows(results: Results) -> list[list[str]]:
    rows = [["shape", "bitlathe", "torch", "lead"]]
    for cell in results.mul:
        times = (f"{seconds * 1e6:,.1f}" for seconds in (cell.ours, cell.stock))
        rows.append([f"{cell.rows} x {cell.k}", *times, _figure("lead", cell.stock / cell.ours)])
    return rows


def _microseconds(timing: Timing) -> str:
    value = timing.seconds * 1e6
    return f"{value:,.{1 if value < 100 else 0}f}"


def _figure(name: str, value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.0%}" if name == "share_of_limit" else f"{value:.2f}x"


def _align(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * (width - 1) + ":" for width in widths]
    return [
        "| " + " | ".join(map(str.rjust, row, widths)) + " |" for row in (rows[0], rule, *rows[1:])
    ]
