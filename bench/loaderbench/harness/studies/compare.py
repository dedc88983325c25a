"""``run``: cases side by side. Where it compares engines or decoders, each gets the workers that suit it best."""

import time

from loaderbench.harness.case import Case, changed
from loaderbench.harness.feeds.base import LEAST_ROUNDS
from loaderbench.harness.runner.runner import Runner
from loaderbench.harness.runner.session import Session
from loaderbench.results.summary import rates

_PROBING_SECONDS = 4  # for each row, which keeps a default run under a minute
_PROBE_SECONDS, _PROBE_EPOCHS = 0.15, 2  # the better epoch counts: the first also pays for new buffers
_NEAR_BEST = 0.97  # fewer workers are preferred down to this share of the best rate
_MOST_WORKERS = 64


def _probe(runner: Runner, case: Case, workers: int) -> float:
    """Samples a second, or 0 if the setting cannot run."""
    seconds = min(case.max_seconds or _PROBE_SECONDS, _PROBE_SECONDS)
    record = runner.add(changed(case, num_workers=workers, max_seconds=seconds, epochs=_PROBE_EPOCHS), "search")
    runner.session.result.cases.pop()  # it is no row of the table
    for number in range(1, _PROBE_EPOCHS + 1):
        runner.epoch(record, number)
    runner.rest(record)
    return max(rates(record)) if record.summary else 0.0


def _probe_workers(runner: Runner, case: Case) -> dict[int, float]:
    """The rate at the usual number of workers, at none and at one a CPU; then more or fewer, while that pays."""
    session, usual, began = runner.session, case.num_workers or 0, time.monotonic()
    most = min(_MOST_WORKERS, runner.batches_a_rank(case) // LEAST_ROUNDS)
    found = {usual: _probe(runner, case, usual)}
    while found[usual]:
        best = max(found, key=lambda workers: found[workers])
        wanted = [0, max(int(session.cpus), 1), 2 * best, best // 2]
        untried = [workers for workers in wanted if workers not in found and workers <= most]
        spent = session.ranks.gather(time.monotonic() - began)[0]  # all ranks go by one clock
        if not untried or (len(found) > 1 and spent + spent / len(found) > _PROBING_SECONDS):
            break
        found[untried[0]] = _probe(runner, case, untried[0])
    return found


def _fewest_near_best(found: dict[int, float]) -> int:
    return min(workers for workers, rate in found.items() if rate >= _NEAR_BEST * max(found.values()))


def compare(session: Session, cases: list[Case]) -> None:
    wants_probes = cases[0].num_workers is None and len({case.method for case in cases}) > 1
    with Runner(session, cases) as runner:
        settled = {record.config.work for record in session.earlier}
        named = session.ranks.gather(runner.cases)[0]  # with rank 0's paths, as the result has them
        to_probe = {
            case.work: case
            for case, saved in zip(runner.cases, named, strict=True)
            if wants_probes and (case.is_peer or not case.loader) and saved.work not in settled
        }
        probes = {}
        if to_probe:
            with session.console.bar("Choosing workers", len(to_probe), "rows") as bar:
                for work, case in to_probe.items():
                    probes[work] = _probe_workers(runner, case)
                    bar.update()
        # A row whose probes ran out of time must not lose to another only because that one got further.
        most = max((_fewest_near_best(found) for found in probes.values()), default=0)
        for work, found in probes.items():
            may_gain = 0 < _fewest_near_best(found) == max(found) or max(found) < int(session.cpus)
            if may_gain and max(found.values()) and max(found) < most:
                found[most] = _probe(runner, to_probe[work], most)
        records = []
        for case in runner.cases:
            if found := probes.get(case.work, {}):
                case = changed(case, num_workers=_fewest_near_best(found))
            records.append(runner.add(case))
            if found:
                records[-1].worker_probes = dict(sorted(found.items()))
        runner.interleave(records)
