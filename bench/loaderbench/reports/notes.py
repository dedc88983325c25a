"""What a reader must know about a table, and what it comes down to."""

from collections import defaultdict
from collections.abc import Iterator

from loaderbench.errors import some
from loaderbench.observer import OVERLONG, REPAIRED
from loaderbench.reports import units
from loaderbench.reports.labels import workers_are_swept
from loaderbench.reports.tables import CaseRow, baseline_of, cache_groups, ratio
from loaderbench.results.schema import CaseResult, Result, Summary
from loaderbench.results.summary import COLD_BELOW, UTILIZATION_MARK, is_noisy

NO_STEP = (
    "Zero workers wins only because no step is simulated: in training, loading would then hold up every step. "
    "Give --step-time to see that."
)
_UNEQUAL_SIZE = 1.1  # the bytes of a sample in one row over those in another
_LEAST_SHARDS, _SHARDS_A_READER = 4, 2  # with fewer, start-up and shared shards decide the figure


def wins_for_want_of_a_step(best: CaseRow, rows: list[CaseRow]) -> bool:
    """Whether the fastest row has no workers where others were tried, and no step that they would overlap."""
    config = best.case.config
    tried = any(best.case.worker_probes) or workers_are_swept([row.case.config for row in rows])
    return tried and not config.num_workers and not config.step_time


def _about_the_work(case: CaseResult, summary: Summary, result: Result) -> Iterator[str]:
    if summary.projected and summary.epoch_seconds:
        subset = case.measured_samples != case.dataset_samples
        drawn = f" over {case.measured_samples:,} of the {case.dataset_samples:,} samples" if subset else ""
        if summary.freshness == "first read":
            drawn = ", each of samples that nothing had read"
        yield f"~ marks an epoch time projected from capped epochs{drawn}; --max-seconds 0 times whole ones."
    if not summary.steady:
        yield "Too few batches to leave start-up out, so it is in the figure. Use more samples, or fewer workers."
    if len(case.timed) < case.config.epochs:
        rest = "; --resume does the rest" if result.command == "run" else ""
        yield f"Only {len(case.timed)} of {case.config.epochs} epochs were timed{rest}."
    elif is_noisy(case):
        yield "The interval is too wide to go by; a quieter machine, more --epochs or a longer --max-seconds narrow it."
    elif summary.samples_per_s_ci95 is None:
        yield "One epoch gives no interval; use --epochs 3 or more."
    if summary.retries:
        yield f"{units.counted(summary.retries, 'request')} failed or were throttled, and had to be sent again."
    if any(run.slow_requests for epoch in case.timed for run in epoch.ranks):
        yield (
            "Requests went through s3fs, which takes several times the CPU time and may be what sets the pace. "
            "To avoid it, reach the server without a proxy, and without a path in AWS_ENDPOINT_URL."
        )
    if summary.repeated:
        yield f"accelerate repeated {summary.repeated:,} samples an epoch to even out the ranks; they are not counted."
    if summary.padding_saved is not None:
        yield "Batches hold samples of similar length; their saving in bytes is estimated from file sizes."
    if case.extractor:
        yield f"The features are computed by {case.extractor}."
    if case.unreadable:
        yield f"Skipped {units.counted(len(case.unreadable), 'unreadable file')}, all in the JSON. {case.unreadable[0]}"
    files = summary.decoded
    if files.repaired:
        yield f"Each of {units.counted(files.repaired, 'audio file')} {REPAIRED} Re-encode such files."
    if files.overlong:
        yield f"Each of {units.counted(files.overlong, 'clip')} {OVERLONG}"
    if len(files.rates) > 1 and not (case.config.sample_rate or case.config.features):
        rates = some([f"{rate} Hz" for rate in sorted(files.rates)], 6)
        yield f"Mixed sample rates ({rates}); --sample-rate makes them one."
    if case.config.loader and not case.worker_probes and any(other.worker_probes for other in result.cases):
        yield "Unlike the other rows, it was not tried at several numbers of workers. --num-workers sets them for all."
    if any(case.worker_probes) and not case.config.num_workers and not case.config.step_time:
        yield NO_STEP
    if case.worker_probes and 0 < max(case.worker_probes) == case.config.num_workers and summary.steady:
        yield "More workers may be faster still: no more were tried. loaderbench tune looks further."


def _about_the_storage(case: CaseResult, result: Result) -> Iterator[str]:
    storage, config = case.storage, case.config
    if storage is None:
        return
    if config.stored == "features":
        yield "Stored as features, so they were computed once, in the conversion."
    elif storage.decoded:
        yield "Stored decoded, so decoding was done once, in the conversion."
    if storage.shuffle in ("shard-local", "shards + buffer"):
        yield "The shuffle is approximate: a batch draws on a few shards, not on all."
    for dataset in result.datasets:
        if dataset.data == config.data and storage.copy and storage.mount_point != dataset.mount_point:
            yield (
                f"Read from a copy on {storage.mount_point} ({storage.file_system}), not from the dataset's "
                f"{dataset.mount_point} ({dataset.file_system}). To measure that storage, put --work-dir on it."
            )
    size = storage.bytes * (case.dataset_samples or 1) / (case.measured_samples or 1)
    keeps_blocks = config.engine != "direct" and storage.shuffle != "shards + buffer"  # others drop what they deliver
    if keeps_blocks and case.summary and case.summary.cache_hit_rate is not None and size < config.shard_cache_bytes:
        yield (
            "Each epoch fetched its shards anew, as on a large corpus. This one fits the cache of shards, so a script "
            "that keeps its workers will be faster from its second epoch on."
        )
    readers = (config.ranks or 1) * max(config.num_workers or 0, 1)
    if storage.shards is not None and storage.shards < (needed := max(_LEAST_SHARDS, _SHARDS_A_READER * readers)):
        way = "Measure more samples, or lower --shard-bytes." if storage.copy else "Measure more of them."
        yield f"Under {needed} shards is too little data to judge a shard format by. {way}"


def _about_the_machine(case: CaseResult, summary: Summary, result: Result) -> Iterator[str]:
    if summary.cache_state == "not cold" and (summary.resident_share or 0) >= COLD_BELOW:
        file_system = case.storage.file_system if case.storage else ""
        in_memory = file_system in ("tmpfs", "ramfs")
        why = (
            f"{file_system} lives in memory; put the data on a disk"
            if in_memory
            else "another process may have them mapped"
        )
        yield f"Not cold: the files could not be dropped from the page cache ({why})."
    elif summary.cache_state == "not warm":
        yield "Not warm: the files did not stay in the page cache. Lower --max-samples or use --cache cold."
    elif case.storage and "zfs" in case.storage.file_system and summary.freshness != "first read":
        yield "ZFS has a cache of its own, which cannot be emptied. For cold reads, set primarycache=metadata."
    for rank in summary.ranks:
        if rank.lagging:
            host = result.environment.ranks[rank.rank].host
            best = max(other.samples_per_s or 0 for other in summary.ranks)
            yield (
                f"Rank {rank.rank} on {host} lags: {units.number(rank.samples_per_s)} samples/s against "
                f"{units.number(best)} on the fastest rank. The slowest rank sets the time."
            )
    if summary.worker_growth_bytes:
        yield (
            f"Each worker's memory kept growing, by {units.size(summary.worker_growth_bytes)} an epoch: a leak, or "
            "Python objects being copied. loaderbench memory shows the second."
        )
    if empty := [str(rank.rank) for rank in summary.ranks if not rank.samples]:
        yield f"No samples for rank {some(empty)}: there are more ranks than samples."
    if summary.utilization is not None and summary.utilization < UTILIZATION_MARK:
        yield f"Utilization is under {UTILIZATION_MARK:.0%}: the device would wait for data."


def _about_the_draws(rows: list[CaseRow]) -> Iterator[str]:
    sizes = defaultdict(list)
    for config, runs in ((row.case.config, row.case.timed) for row in rows if row.case.timed[0].draw is not None):
        used = sum(run.bytes_used for epoch in runs for run in epoch.ranks)
        sizes[config.data].append(used / sum(epoch.samples for epoch in runs))
    for each in sizes.values():
        if max(each) > _UNEQUAL_SIZE * min(each):
            yield (
                f"The rows drew samples of unequal size, {units.size(min(each))} to {units.size(max(each))} on "
                "average, which their ratios include. A longer --max-seconds evens that out."
            )


def naming(group: list[CaseRow], rows: list[CaseRow]) -> str:
    """The fewest words that pick ``group`` out of ``rows``: "lmdb" for "lmdb warm" and "lmdb cold"."""
    if len(group) == len(rows):
        return ""
    for name in ("store", "cache", "engine", "decoder"):
        values = list(dict.fromkeys(getattr(row.case.config, name) for row in group))
        shown = all(getattr(row.case.config, name) in row.label.split() for row in group)
        if shown and len(group) == sum(getattr(row.case.config, name) in values for row in rows):
            return ", ".join(values)
    return some([row.label for row in group], 4)


def notes(rows: list[CaseRow], result: Result) -> list[str]:
    """Return the notes under a table: each remark once, with the rows that it is about."""
    about = defaultdict(list)
    measured = [row for row in rows if row.case.summary]
    for row in rows:
        if summary := row.case.summary:
            for note in (
                *_about_the_work(row.case, summary, result),
                *_about_the_storage(row.case, result),
                *_about_the_machine(row.case, summary, result),
            ):
                about[note].append(row)
        else:
            about[f"{row.case.status.capitalize()}: {row.case.error}"].append(row)
    lines = [
        f"{subject}: {note}" if (subject := naming(group, measured if group[0].case.summary else rows)) else note
        for note, group in about.items()
    ]
    if len({c.batch for c in (row.case.config for row in measured) if c.step_time and not c.step_size}) > 1:
        lines.append("Every batch size got the same step time, which favours large ones. --step-size scales it.")
    workers = defaultdict(set)
    for config in (row.case.config for row in measured):
        workers[config.ranks].add((config.method, config.num_workers))
    if len(set(map(frozenset, workers.values()))) > 1:
        lines.append("The workers a rank differ between the rank counts. For scaling alone, give --num-workers.")
    if measured and result.command in ("run", "demo"):
        best = max(measured, key=lambda row: row.case.summary.samples_per_s if row.case.summary else 0)
        if not best.case.worker_probes and wins_for_want_of_a_step(best, measured):
            lines.append(NO_STEP)
    lines += _about_the_draws(measured)
    if len(cache_groups(rows)) > 1:
        lines.append("Each row is compared with the first that has the same cache state.")
    if any((first := baseline_of(row, rows)) is not row and not ratio(row, first).excludes(1) for row in measured):
        lines.append("? marks no detectable difference from the first row: the ratio's 95% interval holds 1.")
    return lines
