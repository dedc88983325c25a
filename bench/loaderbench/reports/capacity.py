"""The report of ``capacity``. Its verdict comes first."""

import math
from collections.abc import Iterator
from statistics import geometric_mean

from loaderbench.harness.case import Case, changed
from loaderbench.reports import snippets, tables, units
from loaderbench.reports.document import Block, Code, LineChart, Notes, Point, ReportTable, Verdict, tabulate
from loaderbench.reports.freshness import forget_history
from loaderbench.reports.notes import notes
from loaderbench.results.capacity import LOADING_CPU_SHARE, Capacity, Ending
from loaderbench.results.schema import JUST_WRITTEN_HOURS, Result
from loaderbench.results.summary import NOISY_SPAN, fits_in_memory

_NOT_FLAT: dict[Ending, str] = {
    "readers": "the rate was still rising at the most readers that a rank starts. Launch it on more ranks",
    "cpus": "the readers ran out of this machine's CPUs first. Launch it on more machines, or on an idle one",
    "time": "the rate was still rising when the time was up. Give a larger --budget",
    "samples": "the dataset has too few files or shards for more readers. Measure more of the corpus",
}
_SMALLER = 0.8  # of the bytes or the CPUs, for another backend or engine to be worth naming


def _given(found: Capacity, rate: str) -> float:
    return geometric_mean(getattr(load, rate) for load in found.repeats)


def _shortage(found: Capacity) -> str:
    if found.storage_limit == "requests":
        given, needed = units.number(_given(found, "requests_per_s")), units.number(found.need.requests_per_s)
        return f"Requests run out first: it gives {given} a second, and the job needs {needed}."
    given, needed = units.size(_given(found, "bytes_per_s")), units.size(found.need.bytes_per_s)
    return f"Bandwidth runs out first: it gives {given}/s, and the job needs {needed}/s."


def _answer(found: Capacity) -> str:
    """Word the verdict: how many GPUs are fed, and what runs out first."""
    job, (low, high) = found.job, found.gpus_fed_ci95 or (found.gpus_fed, found.gpus_fed)
    verb, amount = "feeds" if found.is_first_read else "fed", "about" if found.ending == "flat" else "at least"
    fed = f"the storage {verb} {amount} {units.number(found.gpus_fed)} GPUs"
    fed += f" ({units.span(found.gpus_fed_ci95)})" if found.gpus_fed_ci95 else ""
    if not found.is_first_read:
        fed += f" with samples that were {'just written' if found.just_written else 'read again'}"
    fed += f", and the job has {job.gpus:,}."
    if found.limit == "cpu":
        return (
            f"No: the CPUs run out first. They feed about {units.number(found.gpus_fed_by_cpus)} GPUs: each needs "
            f"{units.number(found.need.cpus_per_gpu)} CPUs and has {units.number(job.cpus_per_gpu)}. T{fed[1:]}"
        )
    if found.limit != "none":
        return f"{'No' if high < job.gpus else 'It cannot tell'}: {fed} {_shortage(found)}"
    return f"{'Yes' if found.is_first_read and low >= job.gpus else 'It cannot tell'}: {fed} The CPUs suffice."


def _fits(found: Capacity) -> bool:
    return fits_in_memory(found.corpus_bytes, found.job.memory_per_node)


def _storage_way_out(found: Capacity, case: Case, is_local: bool) -> list[str | Code]:
    need, size = found.need, units.size(found.corpus_bytes)
    if is_local and _fits(found):
        return [
            f"The cheapest way out is to wait: the corpus, {size}, fits each node's page cache, so only the first "
            "epoch is read from the storage."
        ]
    a_node = units.size(need.bytes_per_s / found.job.nodes)
    copy = f"copy the corpus, {size}, to each node, on a disk that gives {a_node}/s"
    if found.storage_limit == "requests" and found.cost.requests > 0.5:
        shards = next(each for each in found.other_backends if each.backend in ("webdataset", "parquet"))
        return [
            f"The cheapest way out is to repack into shards, which are projected to need "
            f"{units.number(shards.requests_per_s)} requests a second and {units.size(shards.bytes_per_s)}/s. So far "
            f"the storage was only seen to give {units.size(_given(found, 'bytes_per_s'))}/s, so measure the store:",
            snippets.convert_to(case, shards.backend),
        ]
    smallest = min(found.other_backends, key=lambda each: each.bytes_per_s)
    if smallest.bytes_per_s < _SMALLER * need.bytes_per_s:
        return [
            f"The cheapest way out is to repack as {smallest.backend}, which is projected to need "
            f"{units.size(smallest.bytes_per_s)}/s. If that is still too much, {copy}.",
            snippets.convert_to(case, smallest.backend),
        ]
    return [
        f"No other backend needs fewer bytes. The cheapest way out is to {copy}, or to store less for each sample, as "
        "with compressed audio at the rate that you train at."
    ]


def _cpu_way_out(found: Capacity, case: Case) -> list[str | Code]:
    job, direct = found.job, found.direct_cpus_per_gpu
    direct = direct if direct and direct < _SMALLER * found.need.cpus_per_gpu else None  # less may be noise
    if direct and direct <= job.cpus_per_gpu:
        return [f"The cheapest way out is DirectLoader, with which a GPU needs about {units.number(direct)} CPUs."]
    least = min(found.need.cpus_per_gpu, direct or found.need.cpus_per_gpu)
    how = " with DirectLoader" if least == direct else ""
    return [
        f"The way out is nodes with {math.ceil(least * job.gpus_per_node)} CPUs{how}; if yours differ from this "
        "machine, give --cpus-per-node. To make a sample cheaper, find out what it spends its time on:",
        snippets.command("diagnose", changed(case, cache="warm")),
    ]


def _ask_again(found: Capacity, case: Case) -> Code:
    job = found.job
    nodes = {"cpus_per_node": f"{job.cpus_per_node:g}", "memory_per_node": f"{job.memory_per_node / 1e9:.12g}"}
    hours = {"hours": f"{job.hours:.12g}"} if job.hours else {}
    return snippets.capacity(case, job.gpus, gpus_per_node=job.gpus_per_node, **nodes, **hours)


def _doubts(found: Capacity, result: Result, case: Case) -> Iterator[str | Code]:
    if found.ending != "flat":
        yield f"The storage's limit was not found: {_NOT_FLAT[found.ending]}."
    if found.is_first_read and (interval := found.gpus_fed_ci95) and interval[1] > NOISY_SPAN * interval[0]:
        yield "The storage's rate varied too much to book a cluster by. Run it again when the server is quieter."
    if found.is_first_read:
        return
    again = _ask_again(found, case)
    cached = "This is no cold speed: a cache of the server or the disk may have held the samples, and fed more GPUs."
    if found.just_written:
        yield from (f"{cached} To settle it, ask again {JUST_WRITTEN_HOURS} hours after they were written:", again)
    else:
        yield f"{cached} Too few were unread. To settle it, measure more of the corpus:"
        yield _ask_again(found, changed(case, data="LARGER_DATASET"))
        yield from forget_history(result.datasets[0], again)


def _verdict(found: Capacity, result: Result, case: Case) -> Verdict:
    parts: list[str | Code] = [_answer(found)]
    storage_is_short = found.storage_limit and found.gpus_fed < found.job.gpus
    ways = [_storage_way_out(found, case, result.datasets[0].is_local)] if storage_is_short else []
    if found.gpus_fed_by_cpus < found.job.gpus and found.limit != "cpu":
        then = f"After that the CPUs run out, at about {units.number(found.gpus_fed_by_cpus)} GPUs."
        ways.append([then, *_cpu_way_out(found, case)])
    elif found.limit == "cpu":
        ways.insert(
            0, [*_cpu_way_out(found, case), *([f"After that, {found.storage_limit} runs out."] if ways else [])]
        )
    return Verdict([*parts, *(part for way in ways for part in way), *_doubts(found, result, case)])


def _needs(found: Capacity) -> ReportTable:
    need, job, at_least = found.need, found.job, "" if found.ending == "flat" else "at least "

    def row(name: str, rate: str, cost: float, scale: float = 1) -> list[str]:
        # A rate other than the one that ran out might have been higher.
        is_bound = {"bytes_per_s": "bandwidth", "requests_per_s": "requests"}.get(rate, found.storage_limit)
        mark = at_least or ("" if is_bound == found.storage_limit else "at least ")
        seen = max(_given(found, rate), (found.small_requests_per_s or 0) if mark and rate == "requests_per_s" else 0)
        given = mark + units.number(seen / scale)
        return [name, units.number(cost / scale), units.number(getattr(need, rate) / scale), given]

    rows = [
        row("samples/s", "samples_per_s", 1),
        row("MB/s", "bytes_per_s", found.cost.bytes, 1e6),
        row("requests/s", "requests_per_s", found.cost.requests),
        ["CPU time; CPUs a GPU", units.duration(found.cost.cpu_seconds), units.number(need.loading_cpus_per_gpu), ""],
        ["the same with room for training", "", units.number(need.cpus_per_gpu), units.number(job.cpus_per_gpu)],
    ]
    title = f"What {units.counted(job.gpus, 'GPU')} on {units.counted(job.nodes, 'node')} need"
    return ReportTable(title, ["what", "a sample", "the job needs", "there is"], rows)


def _curve(found: Capacity) -> list[Block]:
    table = tabulate(
        "What the storage gives",
        found.curve,
        {
            "readers": lambda load: f"{load.readers:,}",
            "samples/s": lambda load: units.number(load.samples_per_s),
            "MB/s": lambda load: units.number(load.bytes_per_s / 1e6),
            "requests/s": lambda load: units.number(load.requests_per_s),
            "readers' CPU": lambda load: units.percent(load.cpu_share),
            "samples": lambda load: (
                "just written" if found.just_written else "read again" if load.draw is None else "first read"
            ),
        },
    )
    series = {"measured": [Point(load.readers, load.samples_per_s) for load in found.curve]}
    if found.need.samples_per_s < 3 * max(load.samples_per_s for load in found.curve):  # or the curve would be flat
        series["the job needs"] = [Point(load.readers, found.need.samples_per_s) for load in found.curve]
    return [
        table,
        LineChart("The storage's rate against readers", "concurrent readers", "samples/s", series, doubling=True),
    ]


def _other_backends(found: Capacity) -> ReportTable:
    return tabulate(
        "What the job would need of other backends, all projected",
        found.other_backends,
        {
            "backend": lambda each: each.backend,
            "size on disk": lambda each: f"~{units.size(each.corpus_bytes)}",
            "MB/s": lambda each: f"~{units.number(each.bytes_per_s / 1e6)}",
            "requests/s": lambda each: f"~{units.number(each.requests_per_s)}",
        },
    )


def _remarks(found: Capacity, result: Result, case: Case) -> Iterator[str]:
    job, hosts = found.job, len({machine.host for machine in result.environment.ranks})
    corpus = f"The corpus, {units.size(found.corpus_bytes)}"
    corpus += f" as projected for {units.number(job.hours)} hours," if job.hours else ","
    memory = f"a node's page cache ({units.size(job.memory_per_node)} of memory)"
    if not result.datasets[0].is_local:
        yield f"{corpus} {'would' if _fits(found) else 'would not'} fit {memory}, but objects never stay in that."
    elif _fits(found):
        yield f"{corpus} fits {memory}, so the storage matters in the first epoch only."
    elif fits_in_memory(found.corpus_bytes / job.nodes, job.memory_per_node):
        yield f"{corpus} does not fit {memory}. It would if each node kept to its own part in every epoch."
    else:
        yield f"{corpus} does not fit {memory}, nor that of all nodes together, so every epoch reads the storage."
    engine = "DirectLoader" if case.engine == "direct" else "a DataLoader"
    yield (
        f"The CPU time is that of {engine} with one worker on this machine. Loading may take {LOADING_CPU_SHARE:.0%} "
        f"of a node's {job.cpus_per_node:g} CPUs; the rest is room for the training itself."
    )
    if found.small_requests_per_s is not None:
        yield f"Asked for one byte at a time, the storage gave {units.number(found.small_requests_per_s)} requests/s."
    storage = result.cases[0].storage
    on_disk = bool(storage and storage.on_disk)
    if on_disk and job.nodes > hosts and found.is_first_read:
        fed = units.number(found.gpus_fed / hosts)
        yield f"The data is on a local disk. With such a copy on each node, each is projected to feed {fed} GPUs."
    elif not on_disk and job.nodes > hosts and found.gpus_fed < job.gpus:
        yield (
            f"The load came from {units.counted(hosts, 'machine')}, whose own link or mount may be the limit. "
            "Launch it on more machines to tell."
        )
    if not on_disk:
        yield "Others who share the server take their part of these rates, at the time of measuring and of training."


def capacity(result: Result) -> list[Block]:
    if (found := result.capacity) is None:
        return [Verdict(["Nothing could be measured."]), Notes(notes(tables.rows_of(result), result))]
    case = changed(
        result.cases[0].config, step_time=found.job.step_seconds, cache="auto", backend="files", num_workers=None
    )
    return [
        _verdict(found, result, case),
        _needs(found),
        *_curve(found),
        _other_backends(found),
        Notes(list(_remarks(found, result, case))),
    ]
