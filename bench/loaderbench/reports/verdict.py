"""What a table of cases comes down to, and what to do next."""

from loaderbench.errors import some
from loaderbench.reports import snippets, units
from loaderbench.reports.document import Code, Verdict
from loaderbench.reports.freshness import to_settle, what_training_sees
from loaderbench.reports.labels import engines_are_chosen
from loaderbench.reports.notes import wins_for_want_of_a_step
from loaderbench.reports.tables import CaseRow, cache_groups, ratio
from loaderbench.results.schema import Result
from loaderbench.results.summary import UTILIZATION_MARK, beats, is_cold_in_name_only, is_noisy

# No conversion at all; then no extra library; then formats that other tools read too; then the rest.
_SIMPLEST_FIRST = ["files", "memmap", "pt-shards", "pt", "webdataset", "parquet", "lmdb", "hdf5", "tensordict"]
_WORTH_KNOWING = 1.2  # a lead this large that is not detectable calls for a longer run
_SURE = 0.99  # the confidence that a winner needs: at 95%, one run in twenty would name one among equals
_LEAST_LEAD = 1.03  # less may come from the order in which the rows take their turns
_POORLY_MIXED = 0.5  # of the shards that a true shuffle's batch draws on
_MEASURE_MORE = "Next, run it on a quieter machine, or with more --epochs."


def _speed(row: CaseRow) -> float:
    return row.case.summary.samples_per_s if row.case.summary else 0


def _ranked(rows: list[CaseRow]) -> list[CaseRow]:
    return sorted((row for row in rows if row.case.summary), key=_speed, reverse=True)


def _beats(row: CaseRow, other: CaseRow) -> bool:
    return beats(row.case, other.case, _SURE, _LEAST_LEAD)


def _are_read_alike(rows: list[CaseRow]) -> bool:
    """Whether the rows can be ranked: one that may have come from a cache cannot be against one that did not."""
    return len({is_cold_in_name_only(row.case) for row in rows if row.case.cache == "cold"}) < 2


def _winner(rows: list[CaseRow]) -> str | None:
    """Say which row wins and by how much, or that the leaders cannot be told apart."""
    if len(ranked := _ranked(rows)) < 2:
        return None
    best, second = ranked[:2]
    if not _are_read_alike(ranked):
        return "It cannot tell which is fastest, since only some rows made first reads."
    lead = ratio(best, second)
    if lead.interval is None:
        return f"{best.label} ran at {units.times(lead)} {second.label}, but one epoch cannot tell them apart."
    first = next(row for row in rows if row.case.summary)
    versus = f"{units.times(ratio(best, first))} as fast as {first.label}"
    if tied := [row for row in ranked[1:] if not _beats(best, row)]:
        rivals = ("any of " if len(tied) > 1 else "") + some([row.label for row in tied], 8)
        if any(is_noisy(row.case) for row in (best, *tied)):
            sentence = f"It cannot tell {best.label} from {rivals}: the figures are too noisy"
        else:
            sentence = f"The leaders cannot be told apart: no detectable difference between {best.label} and {rivals}"
            sentence += (
                f" (a winner leads by {_LEAST_LEAD - 1:.0%} at {_SURE:.0%} confidence)"
                if any(ratio(best, row).excludes(1) for row in tied)
                else ""
            )
        return sentence + (f"; {best.label} is {versus}." if first is not best and _beats(best, first) else ".")
    also = "" if first in (best, second) else f", and {versus}"
    how = f"On samples {best.case.summary.freshness}, " if best.case.summary and is_cold_in_name_only(best.case) else ""
    return f"{how}{best.label} wins: {units.times(lead)} as fast as {second.label}{also}."


def verdicts(rows: list[CaseRow]) -> list[str]:
    """Name a winner for each cache state, since the cache is not the user's choice."""
    return [sentence for group in cache_groups(rows) if (sentence := _winner(group))]


def _simplicity(row: CaseRow) -> int:
    backend = row.case.config.backend
    if not snippets.is_repacked(row.case):
        return -1
    return _SIMPLEST_FIRST.index(backend) if backend in _SIMPLEST_FIRST else len(_SIMPLEST_FIRST)


def _backend_choice(rows: list[CaseRow]) -> tuple[str, CaseRow | None]:
    """The simplest backend among those tied with the fastest; None where the rows give no grounds for a choice."""
    best, *others = ranked = _ranked(rows)
    if any(is_cold_in_name_only(row.case) for row in ranked):
        return "it cannot tell which backend is best, since not all of them gave a first read.", None
    tied = [row for row in others if not _beats(best, row)]
    # A wide interval ties a row with the fastest, but is no reason to convert: it must also beat the data as it is.
    as_it_is = min(ranked, key=_simplicity)
    if not snippets.is_repacked(as_it_is.case):
        if gaining := [row for row in [best, *tied] if _beats(row, as_it_is)]:
            best, *tied = gaining
        elif as_it_is is not best:
            tied = [as_it_is]
    choice = min([best, *tied], key=_simplicity)
    rivals = [row for row in [best, *tied] if row is not choice]
    if rivals and not _beats(choice, as_it_is) and (is_noisy(choice.case) or is_noisy(best.case)):
        return "it cannot tell which backend is best: the figures are too noisy.", None
    case, first = choice.case, next(row for row in rows if row.case.summary)
    size = case.storage.bytes * (case.dataset_samples or 1) / (case.measured_samples or 1) if case.storage else None
    sentence = f"{'choose' if snippets.is_repacked(case) else 'keep'} {case.config.store}"
    sentence += f", about {units.size(size)} on disk."
    if choice is not first:
        sentence += f" It is {units.times(ratio(choice, first))} as fast as {first.label}."
    if rivals:
        names, verb = some([row.label for row in rivals], 8), "is" if len(rivals) == 1 else "are"
        sentence += f" {names} {verb} not detectably faster, and {case.config.store} is simpler."
    elif choice is not ranked[0]:
        sentence += f" {ranked[0].label} is not detectably faster than it, nor than {as_it_is.label}."
    elif others:
        runner_up = next((row for row in others if row.case.config.store != case.config.store), others[0])
        sentence += f" The next best is {runner_up.label}."
    if (lead := ratio(ranked[0], choice).value) > _WORTH_KNOWING:
        sentence += f" More --epochs may show that {ranked[0].label} is faster: it ran at {units.number(lead)}x."
    if (mixing := case.mixing) and mixing.in_a_batch < _POORLY_MIXED * mixing.in_a_true_shuffle:
        sentence += (
            f" Mind its shuffle: a batch draws on {mixing.in_a_batch:.1f} {mixing.unit}, where a true shuffle's "
            f"draws on {mixing.in_a_true_shuffle:.1f}."
        )
    return sentence, choice


def _backends(rows: list[CaseRow]) -> list[str | Code]:
    """Advise a backend, and say how to adopt it. Where more than backends were swept, each counts with its fastest."""
    groups = [group for group in cache_groups(rows) if _ranked(group)]
    parts: list[str | Code] = []
    if len({row.case.config.method for row in rows}) > 1 and not engines_are_chosen([row.case.config for row in rows]):
        parts.append("Each backend is compared by its fastest row.")
    choices = []
    for group in groups:
        fastest = {(row.case.config.data, row.case.config.store): row for row in reversed(_ranked(group))}
        sentence, choice = _backend_choice([row for row in group if any(row is each for each in fastest.values())])
        has_state = len(groups) > 1 or is_cold_in_name_only(group[0].case) or choice is None
        sentence = f"with a {group[0].case.cache} cache, {sentence}" if has_state else sentence
        parts.append(sentence[0].upper() + sentence[1:])
        choices += [choice] if choice else []
    if len(groups) > 1:
        parts.append(
            "Training has a warm cache from its second epoch on if the dataset fits in memory, else a cold one."
        )
    if not choices:
        return parts if any(is_cold_in_name_only(row.case) for row in rows) else [*parts, _MEASURE_MORE]
    if repacked := {row.case.config.store: row for row in choices if snippets.is_repacked(row.case)}:
        lines = [line for row in repacked.values() for line in snippets.convert(row.case).lines]
        parts += ["Next, convert the dataset:", Code(lines)]
        row = next(iter(repacked.values()))
        is_printed = not (row.case.config.is_users_loader or wins_for_want_of_a_step(row, rows))
        return [*parts, "Then load it as it was measured:", snippets.loader(row.case)] if is_printed else parts
    return [*parts, *_next_step(choices[0], rows)]


def _next_step(best: CaseRow, rows: list[CaseRow]) -> list[str | Code]:
    case, utilization = best.case.config, best.case.summary.utilization if best.case.summary else None
    if case.is_users_loader and not case.loader:  # from loaderbench.benchmark
        if utilization is None:
            return ["Next, pass your training step's seconds as step_time=, to learn whether the device would wait."]
        return ["It keeps up with the step." if utilization >= UTILIZATION_MARK else "Next, try more workers."]
    if utilization is not None and utilization < UTILIZATION_MARK:
        command = snippets.command("tune" if case.loader else "diagnose", case)
        return [f"At best the device is busy {utilization:.0%} of the time. Next, find out what would help:", command]
    if case.engine == "direct" and not wins_for_want_of_a_step(best, rows):
        sentence = "Next, put the direct engine in your training script:"
        return [sentence, snippets.direct_loader(best.case), *snippets.convert_first(best.case)]
    if utilization is not None:
        return ["That keeps up with the step. Next, find the fewest workers that do:", snippets.command("tune", case)]
    advice = "Next, set the workers. Add --step-time with the seconds that your training step takes:"
    return [advice, snippets.command("tune", case)]


def _advice(rows: list[CaseRow], seen: list[str | Code]) -> list[str | Code]:
    """Return the finding and the next step. ``seen``, on whether training will see first reads, stands between them."""
    ranked, first = _ranked(rows), next(row for row in rows if row.case.summary)
    best, compares_backends = ranked[0], len({row.case.config.store for row in ranked}) > 1
    if compares_backends and all(row.case.summary and row.case.summary.samples_per_s_ci95 for row in ranked):
        return [*seen, *_backends(rows)]
    found = [*(verdicts(rows) or [f"{best.label} delivers {units.number(_speed(best))} samples/s."]), *seen]
    if compares_backends:
        return [*found, "Next, run it with --epochs 3 or more, which gives a backend to choose."]
    if not _are_read_alike(ranked):
        return found
    if first.case.config.method != best.case.config.method and not _beats(best, first):
        return [*found, f"So far there is no reason to leave {first.label}. Next, try more --epochs."]
    if best is not first and is_noisy(best.case) and not _beats(best, first):
        return [*found, _MEASURE_MORE]
    return [*found, *_next_step(best, rows)]


def verdict(rows: list[CaseRow], result: Result) -> Verdict:
    if not (ranked := _ranked(rows)):
        return Verdict(["Nothing could be measured. The notes say why, and what to change."])
    return Verdict([*_advice(rows, what_training_sees(ranked, result)), *to_settle(rows, result)])
