"""What the diagnosis reports."""

from typing import Any

from msgspec import Struct


class Finding(Struct, omit_defaults=True):
    kind: str
    summary: str
    advice: str
    saving_us: float  # over the recorded steps, if nothing else then limits the run
    evidence: dict[str, Any]
    rank: int | None = None
    link: tuple[int, int] | None = None
    operation: str | None = None


def duration(us: float) -> str:
    for unit, size in (("s", 1e6), ("ms", 1e3)):
        if abs(us) >= size:
            return f"{us / size:,.{1 if abs(us) >= 10 * size else 2}f} {unit}"
    return f"{us:.0f} us"
