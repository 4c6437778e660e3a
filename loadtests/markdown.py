"""Writes rows of results as a Markdown table."""

from collections.abc import Iterable, Sequence
from typing import Any


def cell(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{count:,} × {status}" for status, count in value.items())
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 2 else 2}f}"
    return str(value)


def table(head: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [head, ["---"] * len(head), *([cell(value) for value in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
