"""One workload's rows, each at its best worker count, side by side. engines.py starts it on one rank and on two."""

import sys
from pathlib import Path
from typing import Any

import msgspec

from loaderbench.case import Case, changed
from loaderbench.measure.ranks import join
from loaderbench.studies.runner import Runner
from loaderbench.studies.session import Session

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
        return (1, 2) if cache == "warm" else (2, 8) if ranks == 1 else (1, 4)
    return (0, 2) if ranks == 1 else (0, 1)


def main(output: Path, base: Case, peers: list[str]) -> None:
    ranks = join("cpu", 120)
    session = Session(ranks, output, "run")
    session.console.speaks = False
    with Runner(session, [changed(base, decoder="stock")]) as runner:
        for cache in ("warm", "cold"):
            finalists = []
            for name, changes in contenders(peers, ranks.size, cache).items():
                case = changed(base, cache=cache, **changes)
                counts = [case.num_workers] if "num_workers" in changes else _counts(name, ranks.size, cache)
                tried = [runner.add(changed(case, num_workers=count), name) for count in counts]
                for record in tried if len(tried) > 1 else ():
                    # The direct engine's buffers are new in its first epoch, so it alone needs a warm-up.
                    for number in range(case.engine != "direct", 2):
                        runner.epoch(record, number)
                    runner.rest(record)
                best = max(tried, key=lambda record: record.summary.samples_per_s if record.summary else 0)
                for record in tried:
                    record.epochs.clear()
                    record.stage = name if record is best else "search"
                finalists.append(best)
            runner.interleave(finalists)
    ranks.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]), msgspec.json.decode(sys.argv[2], type=Case), sys.argv[3:])
