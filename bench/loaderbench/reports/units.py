"""Numbers as people read them: three significant digits, and a dash for what is not known."""

from loaderbench.results.stats import Estimate

NONE = "-"
_ROUNDS_TO_ONE = 0.9995  # at three digits


def number(value: float | None) -> str:
    if value is None:
        return NONE
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 or not rounded else f"{rounded:#.3g}"


def span(interval: tuple[float, float] | None) -> str:
    return f"{number(interval[0])}-{number(interval[1])}" if interval else NONE


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NONE
    for unit, length, least in (
        ("h", 3600, 90 * 60),
        ("min", 60, 120),
        ("s", 1, _ROUNDS_TO_ONE),
        ("ms", 1e-3, _ROUNDS_TO_ONE * 1e-3),
    ):
        if seconds >= least:
            return f"{number(seconds / length)} {unit}"
    return f"{number(seconds * 1e6)} µs"


def milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return NONE
    if seconds < 1e-3:
        return f"{seconds * 1e3:.2f}"
    return f"{seconds * 1e3:.1f}" if seconds < 0.01 else f"{seconds * 1e3:.0f}"


def size(count: float | None) -> str:
    if count is None:
        return NONE
    for unit, length in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= _ROUNDS_TO_ONE * length:
            return f"{number(count / length)} {unit}"
    return f"{count:.0f} B"


def percent(share: float | None) -> str:
    return NONE if share is None else f"{share:.0%}"


def times(ratio: Estimate) -> str:
    return f"{number(ratio.value)}x" + (f" ({span(ratio.interval)})" if ratio.interval else "")


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
