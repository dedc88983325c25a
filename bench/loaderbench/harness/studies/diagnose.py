"""Why loading is slow: what each stage costs, where the stalls are, and what each remedy gains."""

import contextlib
import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from loaderbench.catalog.files import FileSource
from loaderbench.catalog.join import Index, build_index
from loaderbench.codecs.options import Options
from loaderbench.harness.case import Case, changed
from loaderbench.harness.feeds.probes import HopFeed, ReplayFeed, StagedFeed
from loaderbench.harness.measure.ranks import Failure
from loaderbench.harness.runner import repack, subset
from loaderbench.harness.runner.placement import Placement
from loaderbench.harness.runner.runner import Runner
from loaderbench.harness.runner.session import Session
from loaderbench.harness.studies.wav_copy import write_as_wav
from loaderbench.io import remote
from loaderbench.reports import units
from loaderbench.reports.notes import UTILIZATION_MARK
from loaderbench.results import stats
from loaderbench.results.schema import Bottleneck, CaseResult, Diagnosis, Epoch, Remedy, Stage
from loaderbench.results.summary import rates
from loaderbench.stores.convert import refuse_inside
from loaderbench.system import machine

_CAUSES: dict[str, Bottleneck] = {
    "open": "storage",
    "read": "storage",
    "decode": "decode",
    "resample": "decode",
    "transform": "transform",
    "collate": "collate",
    "device": "transfer",
}
_HOP_BOUND = 2 / 3  # of the rate that workers reach with nothing to load
_MOST_WORKERS = 64


def _store_for(case: Case) -> str:
    return "webdataset" if remote.is_url(case.data) or remote.is_url(case.work_dir) else "memmap"


def _seconds_each(record: CaseResult) -> float | None:
    """What a sample takes on one rank."""
    return (record.config.ranks or 1) / record.summary.samples_per_s if record.summary else None


def _stages(staged: list[Epoch], hop: CaseResult) -> list[Stage]:
    runs = [run for epoch in staged for run in epoch.ranks]
    totals: dict[str, float] = defaultdict(float)
    for name, seconds in (pair for run in runs for pair in run.stages.items()):
        totals[name] += seconds
    count = max(sum(run.staged_samples for run in runs), 1)
    stages = [
        Stage(name.partition("/")[0], name.partition("/")[2], seconds / count) for name, seconds in totals.items()
    ]
    stages.append(Stage("device", "", sum(run.consume_seconds for run in runs) / sum(run.samples for run in runs)))
    if (through_workers := _seconds_each(hop)) is not None:
        workers = hop.config.num_workers or 1
        rest = sum(
            s.seconds / (workers if s.name == "collate" else 1) for s in stages if s.name in ("collate", "device")
        )
        stages.append(Stage("hop", "", max(0.0, through_workers - rest)))
    return stages


def _bottleneck(given: CaseResult, hop: CaseResult, stages: list[Stage]) -> Bottleneck:
    if given.summary and (given.summary.utilization or 0) >= UTILIZATION_MARK:
        return "none"
    ours, bare = _seconds_each(given), _seconds_each(hop)
    if (workers := given.config.num_workers) and ours and bare:
        # Workers that keep up with the step hide their work behind it, but receiving a batch comes on top.
        step = given.config.step_time / given.config.batch_size
        hidden = sum(stage.seconds for stage in stages if stage.name in _CAUSES) / workers < step
        if bare >= _HOP_BOUND * (ours - step * hidden):
            return "transfer"
    return _costliest(stages)


def _costliest(stages: list[Stage]) -> Bottleneck:
    costs: dict[Bottleneck, float] = defaultdict(float)
    for stage in stages:
        if stage.name in _CAUSES:
            costs[_CAUSES[stage.name]] += stage.seconds
    return max(costs, key=lambda cause: costs[cause])


@contextlib.contextmanager
def _as_wav(runner: Runner, case: Case, resample: bool) -> Iterator[Placement | None]:
    """A temporary copy in the work folder, made once on each host."""
    session, ranks = runner.session, runner.session.ranks
    source = repack.folders_of(session.data(case).index)
    options = Options("fast", case.sample_rate if resample else None, case.channels, case.max_sample_bytes)
    with contextlib.ExitStack() as cleanup:

        def write() -> tuple[str, list[str]] | None:
            if not ranks.leads_host:
                return None
            repack.work_dir(case).mkdir(parents=True, exist_ok=True)
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="wav-", dir=repack.work_dir(case)))
            session.console.remark(
                f"Writing a temporary WAV copy of {len(runner.rows[case.data]):,} samples to {folder}"
            )
            rows, jobs = runner.rows[case.data], machine.usable_cpus()
            return folder, write_as_wav(source, rows, Path(folder), options, jobs, ranks.watchdog.beat)

        opened: list[Index] = []
        try:
            written = ranks.together("writing a WAV copy", write)[ranks.neighbours[0]] or ("", [])
            ranks.together("listing the WAV copy", lambda: opened.append(build_index(*written, case.missing)))
        except Failure as failure:
            session.warn(f"Storing audio as WAV could not be tried: {failure}")
            opened.clear()
        yield Placement(opened[0], np.arange(len(opened[0].source.keys)), copy=True) if opened else None


def _usable_workers(runner: Runner, case: Case) -> int:
    """More would leave too few rounds to time."""
    return min(_MOST_WORKERS, len(runner.rows[case.data]) // (3 * case.batch_size * (case.ranks or 1)))


def _add_remedies(
    runner: Runner, case: Case, staged: CaseResult, cleanup: contextlib.ExitStack
) -> dict[str, CaseResult]:
    """Each remedy that applies, by the way to adopt it."""
    source, workers = runner.session.data(case).index.source, case.num_workers or 0
    records: dict[str, CaseResult] = {}

    def add(name: str, how: str, placement: Placement | None = None, **changes: object) -> None:
        records[how] = runner.add(changed(case, **changes), name, placement=placement)

    if case.decoder == "stock":
        add("fast decoder", "--decoder fast", decoder="fast")
    usable = _usable_workers(runner, case)
    more = {max(2 * workers, math.ceil(runner.session.cpus)), max(4 * workers, 8)}
    for count in sorted({min(count, usable) for count in more}):
        if count > workers:
            add(units.counted(count, "worker"), f"--num-workers {count}", num_workers=count)
    if workers:
        add("no workers", "--num-workers 0", num_workers=0)
    crew = max(machine.default_workers("direct", runner.session.cpus), workers)
    add("the direct engine", "DirectLoader (--engine direct)", engine="direct", decoder="fast", num_workers=crew)
    if not isinstance(source, FileSource):
        return records
    add("repacking", f"loaderbench convert --backend {_store_for(case)}", backend=_store_for(case))
    audio = [field for field in source.fields.values() if field.kind == "audio"]
    compressed = any(not suffix.lower().endswith(".wav") for field in audio for _, suffix in field.places)
    if compressed and (copy := cleanup.enter_context(_as_wav(runner, case, resample=False))):
        add("storing WAV", "re-encode the audio as WAV", copy)
    resampled = any(name.startswith("resample/") for run in staged.epochs[0].ranks for name in run.stages)
    if resampled and (copy := cleanup.enter_context(_as_wav(runner, case, resample=True))):
        add(f"storing at {case.sample_rate} Hz", f"keep the audio as WAV at {case.sample_rate} Hz", copy)
    return records


def _gpus(session: Session, given: CaseResult, flat_out: list[CaseResult], cause: Bottleneck) -> float | None:
    """By the CPU time that a sample costs, or by the best rate seen where storage is the limit."""
    case, summary = given.config, given.summary
    if not case.step_time or not summary or not summary.cpu_cores:
        return None
    machines = session.machines
    hosts = len({each.host for each in machines})
    supply = sum(each.cpus for each in machines) * summary.samples_per_s / summary.cpu_cores
    if cause == "storage":
        supply = min(supply, max(record.summary.samples_per_s for record in [given, *flat_out] if record.summary))
    return supply / hosts / (case.batch_size / case.step_time)


def diagnose(session: Session, case: Case) -> None:
    if isinstance(source := session.data(case).index.source, FileSource):
        refuse_inside(repack.work_dir(case), source.root, "--work-dir")
    # Naming a store among the first cases keeps the subset small enough to be copied.
    packed = [changed(case, backend=_store_for(case))] if isinstance(source, FileSource) else []
    with contextlib.ExitStack() as cleanup, Runner(session, [case, *packed]) as runner:
        case = runner.cases[0]
        cache = subset.cache_for(case, session)
        other = "cold" if cache == "warm" else "warm"
        bare = changed(case, step_time=0.0, num_workers=0, engine="torch")
        given = runner.add(case, "as given")
        staged = runner.add(bare, "stages", StagedFeed)
        runner.epoch(staged, 0)  # which shows the remedies that apply
        if not runner.can_run(given) or not runner.can_run(staged):
            return
        # A server's cache is out of reach, so there is no telling its fetching from our preparing by it.
        by_cache = {cache: given} | ({other: runner.add(changed(case, cache=other), other)} if given.cache else {})
        replayed = runner.add(changed(case, num_workers=0, cache="warm"), "replayed", ReplayFeed)
        plain = runner.add(bare, "in one process")
        hop = runner.add(changed(bare, num_workers=case.num_workers or 1, cache="warm"), "hop", HopFeed)
        remedies = _add_remedies(runner, case, staged, cleanup)
        flat_out = []
        if case.step_time and _costliest(_stages(staged.epochs, hop)) == "storage":
            many = min(max(16, 4 * (case.num_workers or 0)), _usable_workers(runner, case))
            flat_out = [runner.add(changed(bare, num_workers=many), "flat out")]
        staged.epochs.clear()
        runner.interleave(
            [given, *remedies.values(), *list(by_cache.values())[1:], replayed, staged, plain, hop, *flat_out]
        )
    if not given.summary or not staged.summary:
        return
    stages = _stages(staged.timed, hop)
    cause = _bottleneck(given, hop, stages)
    reached = {record.summary.cache_state: _seconds_each(record) for record in by_cache.values() if record.summary}
    cold, warm, ceiling = reached.get("cold"), reached.get("warm"), _seconds_each(replayed)
    more_workers = [record for how, record in remedies.items() if how.startswith("--num-workers")]
    gains = [
        Remedy(record.stage, how, *stats.ratio(rates(record), rates(given), paired=True))
        for how, record in remedies.items()
        if record.summary
    ]
    session.result.diagnosis = Diagnosis(
        bottleneck=cause,
        stages=stages,
        measured_seconds=_seconds_each(plain),
        ceiling_samples_per_s=replayed.summary.samples_per_s if replayed.summary else None,
        preparation_stall_seconds=max(0.0, warm - ceiling) if warm and ceiling else None,
        fetch_stall_seconds=max(0.0, cold - warm) if cold and warm else None,
        remedies=sorted(gains, key=lambda remedy: -remedy.gain),
        gpus_projected=_gpus(session, given, [*flat_out, plain, *more_workers], _costliest(stages)),
    )
