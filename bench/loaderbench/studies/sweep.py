"""Settings, some with several values, to the cases that they stand for."""

import itertools
from typing import Any

from loaderbench.case import Case

# The first varies slowest, so that rows that are compared stand together.
_ORDER = ("cache", "data", "backend", "batch_size", "num_workers", "prefetch_factor", "engine", "decoder")


def expand(settings: dict[str, Any]) -> list[Case]:
    """Every combination of the settings that are lists. With nothing to compare, compare the decoders."""
    swept = {name: list(dict.fromkeys(settings[name])) for name in _ORDER if name in settings}
    if "decoder" not in swept and all(len(values) == 1 for values in swept.values()):
        swept["decoder"] = ["stock", "fast"]
    return [Case(**settings | dict(zip(swept, values, strict=True))) for values in itertools.product(*swept.values())]
