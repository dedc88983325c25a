"""What a table of cases comes down to, and what to do next."""

from loaderbench.errors import some
from loaderbench.reports import snippets, units
from loaderbench.reports.document import Code, Verdict
from loaderbench.reports.tables import Row, cache_groups, ratio
from loaderbench.results.summary import UTILIZATION_MARK

# No conversion at all; then no extra library; then formats that other tools read too; then the rest.
_SIMPLEST_FIRST = ["files", "memmap", "pt-shards", "pt", "webdataset", "parquet", "lmdb", "hdf5", "tensordict"]
_WORTH_KNOWING = 1.2  # a lead this large that is not detectable calls for a longer run


def _speed(row: Row) -> float:
    return row.case.summary.samples_per_s if row.case.summary else 0


def _ranked(rows: list[Row]) -> list[Row]:
    return sorted((row for row in rows if row.case.summary), key=_speed, reverse=True)


def _winner(rows: list[Row]) -> str | None:
    """Which row wins, by how much, or that the leaders cannot be told apart."""
    if len(ranked := _ranked(rows)) < 2:
        return None
    best, second = ranked[:2]
    lead = ratio(best, second)
    if lead.interval is None:
        return f"{best.label} ran at {units.times(lead)} {second.label}, but one epoch cannot tell them apart."
    first = next(row for row in rows if row.case.summary)
    gain = ratio(best, first)
    versus = f"{units.times(gain)} as fast as {first.label}"
    if tied := [row.label for row in ranked[1:] if not ratio(best, row).excludes(1)]:
        rivals = f"any of {some(tied, 8)}" if len(tied) > 1 else some(tied)
        sentence = f"The leaders cannot be told apart: no detectable difference between {best.label} and {rivals}"
        return sentence + (f"; {best.label} is {versus}." if gain.excludes(1) and first is not best else ".")
    also = "" if first in (best, second) else f", and {versus}"
    return f"{best.label} wins: {units.times(lead)} as fast as {second.label}{also}."


def verdicts(rows: list[Row]) -> list[str]:
    """The cache is not the user's choice, so where other things are compared, each state has its own winner."""
    return [sentence for group in cache_groups(rows) if (sentence := _winner(group))]


def _simplicity(row: Row) -> int:
    backend = row.case.config.backend
    if not snippets.is_repacked(row.case):
        return -1
    return _SIMPLEST_FIRST.index(backend) if backend in _SIMPLEST_FIRST else len(_SIMPLEST_FIRST)


def _beats(row: Row, other: Row) -> bool:
    return _speed(row) > _speed(other) and ratio(row, other).excludes(1)


def _backend_choice(rows: list[Row], state: str) -> tuple[str, Row]:
    """The simplest backend among those tied with the fastest."""
    best, *others = _ranked(rows)
    tied = [row for row in others if not ratio(best, row).excludes(1)]
    # A wide interval ties a row with the fastest, but is no reason to convert: it must also beat the data as it is.
    as_it_is = min(_ranked(rows), key=_simplicity)
    if not snippets.is_repacked(as_it_is.case):
        tied = [row for row in tied if row is as_it_is or _beats(row, as_it_is)]
    choice = min([best, *tied], key=_simplicity)
    case, first = choice.case, next(row for row in rows if row.case.summary)
    size = case.storage.bytes * (case.dataset_samples or 1) / (case.measured_samples or 1) if case.storage else None
    what = f"choose {case.config.backend}" if snippets.is_repacked(case) else f"keep {case.config.backend}"
    sentence = f"{state}{what}, about {units.size(size)} on disk."
    sentence = sentence[0].upper() + sentence[1:]
    if choice is not first:
        sentence += f" It is {units.times(ratio(choice, first))} as fast as {first.label}."
    if rivals := [row.label for row in [best, *tied] if row is not choice]:
        sentence += f" It is the simplest of those with no detectable difference: {some(rivals, 8)}."
    elif others:
        runner_up = next((row for row in others if row.case.config.backend != case.config.backend), others[0])
        sentence += f" The next best is {runner_up.label}."
    if (lead := ratio(best, choice).value) > _WORTH_KNOWING:
        sentence += f" More --epochs may show that {best.label} is faster: it ran at {units.number(lead)}x."
    return sentence, choice


def _backends(rows: list[Row]) -> Verdict:
    """They are compared under the engine and the decoder of the fastest row."""
    fastest = _ranked(rows)[0].case.config
    alike = [row for row in rows if row.case.config.method == fastest.method]
    groups = [group for group in cache_groups(alike) if _ranked(group)]
    states = [f"with a {group[0].case.cache} cache, " if len(groups) > 1 else "" for group in groups]
    choices = [_backend_choice(group, state) for group, state in zip(groups, states, strict=True)]
    parts: list[str | Code] = [sentence for sentence, _ in choices]
    if len(alike) < len(rows):
        method = fastest.loader or f"the {fastest.engine} engine with the {fastest.decoder} decoder"
        parts.insert(0, f"The fastest row has {method}, so the backends are compared under that.")
    if len({row.case.config.backend for _, row in choices}) > 1:
        parts.append(
            "Training has a warm cache from its second epoch on if the dataset fits in memory, else a cold one."
        )
    if repacked := {row.case.config.backend: row.case for _, row in choices if snippets.is_repacked(row.case)}:
        lines = [line for case in repacked.values() for line in snippets.convert(case).lines]
        return Verdict([*parts, "Next, convert the dataset:", Code(lines)])
    return Verdict([*parts, *_next_step(choices[0][1])])


def _next_step(best: Row) -> list[str | Code]:
    case, utilization = best.case.config, best.case.summary.utilization if best.case.summary else None
    if case.is_users_loader and not case.loader:  # from loaderbench.benchmark
        if utilization is None:
            return ["Next, pass your training step's seconds as step_time=, to learn whether the device would wait."]
        return ["It keeps up with the step." if utilization >= UTILIZATION_MARK else "Next, try more workers."]
    if utilization is not None and utilization < UTILIZATION_MARK:
        command = snippets.command("tune" if case.loader else "diagnose", case)
        return [f"At best the device is busy {utilization:.0%} of the time. Next, find out what would help:", command]
    if case.engine == "direct":
        sentence = "Next, put the direct engine in your training script:"
        return [sentence, snippets.direct_loader(best.case), *snippets.convert_first(best.case)]
    if utilization is not None:
        return ["That keeps up with the step. Next, find the fewest workers that do:", snippets.command("tune", case)]
    advice = "Next, set the workers. Add --step-time with the seconds that your training step takes:"
    return [advice, snippets.command("tune", case)]


def verdict(rows: list[Row]) -> Verdict:
    if not (ranked := _ranked(rows)):
        return Verdict(["Nothing could be measured. The notes say why, and what to change."])
    compares_backends = len({row.case.config.backend for row in ranked}) > 1
    if compares_backends and all(row.case.summary and row.case.summary.samples_per_s_ci95 for row in ranked):
        return _backends(rows)
    sentences = verdicts(rows) or [f"{ranked[0].label} delivers {units.number(_speed(ranked[0]))} samples/s."]
    if compares_backends:
        return Verdict([*sentences, "Next, run it with --epochs 3 or more, which gives a backend to choose."])
    first = next(row for row in rows if row.case.summary)
    if first.case.config.method != ranked[0].case.config.method and not ratio(ranked[0], first).excludes(1):
        return Verdict([*sentences, f"So far there is no reason to leave {first.label}. Next, try more --epochs."])
    return Verdict([*sentences, *_next_step(ranked[0])])
