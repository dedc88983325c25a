"""The last batches of a watched run in the Trace Event format, which Perfetto and chrome://tracing open."""

import json
from typing import Any

from loaderbench.errors import UsageError
from loaderbench.reports.watch import loader_names
from loaderbench.results.schema import Result


def render(result: Result) -> str:
    """Write a trace with a process for each rank, a track for each loader's loop and one for each worker."""
    if (watch := result.watch) is None:
        raise UsageError("Only a result of watch has a trace. Choose another format.")
    events: list[dict[str, Any]] = []

    def name(kind: str, rank: int, track: int, text: str) -> None:
        events.append({"ph": "M", "name": kind, "pid": rank, "tid": track, "args": {"name": text}})

    def span(text: str, rank: int, track: int, began: float, seconds: float) -> None:
        times = {"ts": round((began - watch.began) * 1e6), "dur": int(seconds * 1e6)}
        events.append({"ph": "X", "name": text, "pid": rank, "tid": track, **times})

    for track, (label, loader) in enumerate(zip(loader_names(watch), watch.loaders, strict=True), 1):
        for rank in loader.ranks:
            name("process_name", rank.rank, track, f"rank {rank.rank}")
            name("thread_name", rank.rank, track, label)
            for asked, wait, step in rank.last_batches:
                span("wait", rank.rank, track, asked, wait)
                span("step", rank.rank, track, asked + wait, step)
            for pid in {pid for pid, _, _ in rank.last_fetches}:
                name("thread_name", rank.rank, pid, f"worker of {label}")
            for pid, began, seconds in rank.last_fetches:
                span("make a batch", rank.rank, pid, began, seconds)
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}) + "\n"
