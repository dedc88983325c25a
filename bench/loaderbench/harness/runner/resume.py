"""Going on with a run that was interrupted, or that measured another number of ranks."""

from loaderbench.errors import UsageError
from loaderbench.harness.case import Case, changed
from loaderbench.harness.runner.session import Session
from loaderbench.results.schema import CaseResult, Result


def _differences(old: Case, new: Case) -> list[str]:
    """The options that keep two cases from being the same measurement."""
    return [name for name in Case.__struct_fields__ if name != "timeout" and getattr(old, name) != getattr(new, name)]


def resume(session: Session, earlier: Result) -> None:
    """Take over what an earlier run measured. A case that is asked for again goes on from its last epoch."""
    if earlier.command not in ("run", "demo"):
        raise UsageError(f"{session.output} is a result of {earlier.command}, which cannot be resumed. Change -o.")
    result, size = session.result, session.ranks.size
    result.cases = [case for case in earlier.cases if case.summary]
    result.cases += [case for case in earlier.cases if not case.summary and case.config.ranks != size]
    result.datasets, result.draws = earlier.datasets, earlier.draws
    session.earlier = [case for case in result.cases if case.config.ranks == size]
    if earlier.environment.world_size > size:  # the earlier run's cases refer to all of its ranks
        result.environment = earlier.environment


def with_earlier_choices(session: Session, case: Case, left_open: list[str]) -> Case:
    """The options that were ``left_open`` for the run to choose stay as the earlier run chose them."""
    if not session.earlier:
        return case
    work = session.ranks.gather(case)[0].work  # the result has rank 0's paths
    if "shard_bytes" in left_open:
        case = changed(case, shard_bytes=session.earlier[0].config.shard_bytes)
    for record in session.earlier:
        old = changed(record.config, engine=case.engine) if "engine" in left_open else record.config
        if old.work == work:
            case = changed(case, **{name: getattr(record.config, name) for name in left_open})
    return case


def check_same_run(session: Session, cases: list[Case]) -> None:
    """Rows that were measured in other ways must not end up in one table."""
    cases = session.ranks.gather(cases)[0]  # the result has rank 0's paths
    sizes = {each.data: each.samples for each in session.result.datasets}
    for record in session.earlier:
        old = record.config
        if names := min((_differences(old, new) for new in cases), key=len):
            was = f"{names[0]} = {getattr(old, names[0])}"
        elif record.dataset_samples not in (None, sizes.get(old.data)):
            was = f"{record.dataset_samples:,} samples in {old.data}"
        else:
            continue
        session.result.cases = []
        raise UsageError(
            f"{session.output} was measured with {was}. Resume with the same, or start anew with another -o."
        )


def take_earlier(session: Session, case: Case) -> CaseResult | None:
    """The earlier record of this case, taken out of the result."""
    if not session.earlier:
        return None
    case = session.ranks.gather(case)[0]
    earlier = next((each for each in session.earlier if not _differences(each.config, case)), None)
    session.result.cases = [each for each in session.result.cases if each is not earlier]
    return earlier
