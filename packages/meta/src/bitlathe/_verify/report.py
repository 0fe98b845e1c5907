"""The report of a run: values that JSON can hold, and a table of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from bitlathe._verify.checks import OUTCOMES, Result
from bitlathe._verify.privacy import anonymous

Report = dict[str, Any]

_MOST_PRINTED = 10


def of_backend(about: Report, results: Sequence[tuple[str, str, Result]]) -> Report:
    """`about` is what `doctor` says of it, and each result has its section and name."""
    failures = [
        {"section": section, "case": name, "message": anonymous(result.message)}
        for section, name, result in results
        if result.outcome == "failed"
    ]
    at_start = [about["reason"]] * (about["state"] == "broken") + about.get("failed_variants", [])
    start = {"section": "start", "case": "self-test"}
    return {
        "name": about["name"],
        "package": about.get("package"),
        "state": about["state"],
        "reason": anonymous(about["reason"]),
        "details": {key: anonymous(value) for key, value in about.get("details", {}).items()},
        "libraries": {it["name"]: it["version"] for it in about.get("libraries", ())},
        "sections": [
            _section(name, [result for section, _, result in results if section == name])
            for name in dict.fromkeys(section for section, _, _ in results)
        ],
        "failures": [start | {"message": anonymous(text)} for text in at_start] + failures,
        "race": [{"case": name, **result.figures} for _, name, result in results if result.figures],
    }


def _section(name: str, results: list[Result]) -> Report:
    reasons = Counter(it.message for it in results if it.outcome in ("not run", "refused"))
    return {
        "name": name,
        **{outcome: sum(it.outcome == outcome for it in results) for outcome in OUTCOMES},
        "seconds": round(sum(result.seconds for result in results), 2),
        "reasons": {anonymous(text): count for text, count in reasons.most_common()},
    }


def conclude(found: Report, backends: list[Report], seconds: float) -> Report:
    problems = [anonymous(problem) for problem in found["problems"]]
    passed = any(section["passed"] for backend in backends for section in backend["sections"])
    failed = any(backend["failures"] for backend in backends)
    if not (problems or passed or failed):
        problems.append(f"no backend is ready to run on {found['device']}")
    return {
        "passed": not (problems or failed),
        "seconds": round(seconds, 1),
        "versions": {},
        **found,
        "device": found["device"] and anonymous(found["device"]),
        "problems": problems,
        "backends": backends,
    }


def render(report: Report) -> str:
    return "\n".join(_lines(report))


def _lines(report: Report) -> Iterator[str]:
    yield ", ".join(f"{name} {version}" for name, version in report["versions"].items() if version)
    for backend in report["backends"]:
        yield f"\n{backend['name']} on {report['device']}: {backend['state']}"
        yield from (f"  {line}" for line in _backend_lines(backend))
    yield ""
    yield from report["problems"]
    sections = [section for backend in report["backends"] for section in backend["sections"]]
    counts = {outcome: sum(section[outcome] for section in sections) for outcome in OUTCOMES}
    counts["failed"] = sum(len(backend["failures"]) for backend in report["backends"])
    totals = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    yield f"{'PASSED' if report['passed'] else 'FAILED'} in {report['seconds']:.0f} s: {totals}"


def _backend_lines(backend: Report) -> Iterator[str]:
    if backend["state"] != "broken":  # then it is among the failures
        yield from backend["reason"].splitlines()
    yield from (f"{key}: {value}" for key, value in backend["details"].items() if value != "<path>")
    if backend["sections"]:
        yield " " * 16 + "".join(f"{heading:>9}" for heading in (*OUTCOMES, "seconds"))
    for section in backend["sections"]:
        counts = "".join(f"{section[outcome]:>9}" for outcome in OUTCOMES)
        why = "" if section["passed"] else next(iter(section["reasons"]), "")
        yield f"{section['name']:<16}{counts}{section['seconds']:>9.1f}  {why}".rstrip()
    for race in backend["race"]:
        yield from _race_lines(race)
    for failure in backend["failures"][:_MOST_PRINTED]:
        yield f"failed in {failure['section']}: {failure['case']}"
        yield from (f"  {line}" for line in failure["message"].splitlines())
    if (more := len(backend["failures"]) - _MOST_PRINTED) > 0:
        yield f"and {more} more failures, which --report lists"


def _race_lines(race: Report) -> Iterator[str]:
    def line(case: str, figure: str, lead: float, rival: str) -> str:
        return f"{case:<32}{figure:>16}{lead:>7.2f}x {rival}  {race['kernel']}"

    if "seconds" in race:
        lead = race["float_seconds"] / race["seconds"]
        yield line(race["case"], f"{race['seconds'] * 1e6:,.1f} us", lead, race["dtype"])
    for streams, rates in race.get("tokens_per_second", {}).items():
        ours, theirs = rates["ours"], rates["bfloat16"]
        case, rival = f"{race['case']}, {streams} at once", f"bfloat16's {theirs:,.0f}"
        yield line(case, f"{ours:,.0f} tokens/s", ours / theirs, rival)
