"""Plain results, of which pandas and polars take a list as a table."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Process:
    """A process of a recording. `start` and `end` are None if they lie outside it.

    The name and the arguments are those of its last program. Only captures have arguments, exit codes and signals.
    """

    pid: int
    parent: int | None
    start: int | None
    end: int | None
    exit_code: int | None
    signal: int | None
    samples: int
    name: str
    arguments: list[str] | None


@dataclass(frozen=True)
class FunctionTotal:
    """What a function accounts for: `own` where it is innermost, and `total` wherever it appears."""

    name: str
    own: int
    total: int
