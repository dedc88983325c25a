"""One workload's rows, each at its best worker count, side by side. engines.py starts it on one rank and on two."""

import logging
import sys
from pathlib import Path
from typing import Any

import msgspec

from loaderbench.harness.case import Case, changed
from loaderbench.harness.measure.ranks import join
from loaderbench.harness.measure.usage import Usage
from loaderbench.harness.runner.runner import Runner
from loaderbench.harness.runner.session import Session
from loaderbench.results.schema import CaseResult

THREADED = ("spdl", "nodes", "direct in threads", "plain reads")


def contenders(peers: list[str], ranks: int, cache: str) -> dict[str, dict[str, Any]]:
    def loader(name: str) -> dict[str, Any]:
        return {"engine": "loader", "loader": name}

    rows: dict[str, dict[str, Any]] = {
        "stock": {"decoder": "stock"},
        "fast": {},
        "direct": {"engine": "direct"},
        "direct from memmap": {"engine": "direct", "backend": "memmap"},
        **{name: loader(f"loaderbench.peers:{name}") for name in peers},
    }
    if cache == "cold":
        return rows | {"plain reads": loader("ceilings:read")}
    rows["copying"] = loader("ceilings:copy") | {"num_workers": 0}
    if ranks == 1:
        rows["direct on one core"] = {"engine": "direct", "num_workers": 0}
        rows["direct in threads"] = loader("ceilings:direct_in_threads") | {"num_workers": 2}
    return rows


def _counts(name: str, ranks: int, cache: str) -> tuple[int, ...]:
    if name in THREADED:
        return (1, 2) if cache == "warm" else (4, 16) if ranks == 1 else (2, 8)
    return (0, 2) if ranks == 1 else (0, 1)


def _rate(record: CaseResult) -> float:
    return record.summary.samples_per_s if record.summary else 0


def main(output: Path, base: Case, peers: list[str]) -> None:
    Usage.sample = lambda self: None  # type: ignore[method-assign]  # memory is not compared, and is slow to read
    logging.disable(logging.WARNING)  # LitData repeats one for every epoch
    ranks = join("cpu", 120)
    session = Session(ranks, None, "run")
    session.console.speaks = False
    with Runner(session, [changed(base, decoder="stock")]) as runner:
        for cache in ("warm", "cold"):
            rows = {}
            for name, changes in contenders(peers, ranks.size, cache).items():
                counts = [0] if "num_workers" in changes else _counts(name, ranks.size, cache)
                rows[name] = [
                    runner.add(changed(base, **{"cache": cache, "num_workers": n} | changes), stage=name)
                    for n in counts
                ]
            for number in range(base.epochs + 1):
                for record in [record for records in rows.values() for record in records][:: -1 if number % 2 else 1]:
                    runner.epoch(record, number)
                # A row's slower setting drops out when it is plainly behind, and at the latest after two epochs.
                for name, records in rows.items():
                    best = max(map(_rate, records))
                    rows[name] = [r for r in records if _rate(r) >= best * (0.6 if number < 2 else 1)]
                    for record in records:
                        if not any(record is kept for kept in rows[name]):
                            record.stage = "search"
                            runner.rest(record)
            for records in rows.values():
                runner.rest(records[0])
    session.output = output
    session.save()
    ranks.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]), msgspec.json.decode(sys.argv[2], type=Case), sys.argv[3:])
