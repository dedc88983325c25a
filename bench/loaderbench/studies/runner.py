"""Measure cases side by side: a warm-up each, then their epochs in turn, so that drift hits all alike."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from functools import partial

import msgspec

from loaderbench.backends import not_installed
from loaderbench.case import Case, changed
from loaderbench.data.convert import refuse_inside
from loaderbench.errors import DataError, printable
from loaderbench.measure import limits
from loaderbench.measure.ranks import Failure
from loaderbench.payload import Array
from loaderbench.plugins import Plugin
from loaderbench.results.labels import labels
from loaderbench.results.report import describe_setup
from loaderbench.results.schema import CaseResult
from loaderbench.results.summary import summarize
from loaderbench.studies import repack, subset
from loaderbench.studies.placement import Placement, place
from loaderbench.studies.session import Session
from loaderbench.studies.trial import Trial

_IMPORT_SECONDS, _CLOSING_SECONDS = 300, 60  # on top of --timeout, which is meant for batches
_BAR = "{desc}: {percentage:3.0f}%|{bar:20}| {elapsed}<{remaining}{postfix}"


@contextlib.contextmanager
def _recording_failure(record: CaseResult) -> Iterator[None]:
    """A case that fails becomes a row with its cause, and the others go on."""
    try:
        yield
    except (Failure, DataError) as error:
        record.status, record.error, record.summary = "failed", str(error), None


def _raise_open_files(session: Session, trials: list[Trial]) -> None:
    needed = [0]
    for trial in trials:
        with _recording_failure(trial.record):
            needed.append(max(session.ranks.together("loading the first samples", trial.open_files_needed)))
    kept_open = sum(4 * (t.case.num_workers or 0) + 8 for t in trials if t.case.persistent_workers)
    if raised := limits.raise_open_files(max(needed) + kept_open):
        session.warn(f"Raised the soft open-file limit from {raised[0]} to {raised[1]} (ulimit -n {raised[1]}).")


def _advance(
    session: Session, trials: list[Trial], trial: Trial, number: int, progress: Callable[[float], object]
) -> None:
    record = trial.record
    if record.cache == "cold" and trial.source.shared_files:
        for other in trials:  # workers that persist would keep the store mapped, and so in the cache
            if other.source.root == trial.source.root:
                other.close()
    with _recording_failure(record):
        epochs = [*record.epochs, trial.epoch(number, progress)]
        if number:  # summarised first, so that Ctrl-C cannot leave a summary of other epochs
            summary = summarize(msgspec.structs.replace(record, epochs=epochs))
            record.status, record.error, record.summary = "ok", None, summary
        record.epochs = epochs
    if record.status == "failed":
        session.ranks.attempt("ending the workers", trial.close, _CLOSING_SECONDS)
    session.save()


def _interleave(session: Session, trials: list[Trial]) -> None:
    if not trials:
        return
    names = dict(zip(trials, labels([trial.case for trial in trials]), strict=True))
    epochs = trials[0].case.epochs
    # Each round runs the other way, so that no case always follows the same one.
    turns = [(number, trial) for number in range(epochs + 1) for trial in trials[:: -1 if number % 2 else 1]]
    with session.console.bar("Measuring", len(turns), shape=_BAR) as bar:

        def progress(done: int, share: float) -> None:
            bar.update(done + share - bar.n)

        for done, (number, trial) in enumerate(turns):
            stage = f"epoch {number} of {epochs}" if number else "warm-up"
            bar.set_postfix_str(printable(f"{names[trial]}, {stage}"), refresh=False)
            if trial.record.status != "failed":
                _advance(session, trials, trial, number, partial(progress, done))
            progress(done, 1)


def _import_librosa(session: Session) -> None:
    """Once and before any worker is forked. After an install it compiles for up to a minute."""

    def load() -> None:
        import librosa

        librosa.load  # noqa: B018 (librosa imports its parts when they are first named)

    notice = threading.Timer(5, session.console.remark, ["Importing librosa, which compiles on its first use."])
    notice.start()
    try:
        session.ranks.together("importing librosa", load, _IMPORT_SECONDS)
    finally:
        notice.cancel()


def _with_real_backend(session: Session, case: Case) -> Case:
    """A root that is a store already is read as what it is."""
    index = session.data(case).index
    if case.backend == "files":
        return changed(case, backend=index.source.backend)
    if case.backend != index.source.backend:
        refuse_inside(repack.work_dir(case), repack.folders_of(index).root, "--work-dir")
    return case


def _prepare(session: Session, records: list[CaseResult], rows: dict[str, Array]) -> list[Trial]:
    trials = []
    placements: dict[tuple[str, str], Placement] = {}
    for record in records:
        case, where = record.config, (record.config.data, record.config.backend)
        record.dataset_samples, record.measured_samples = session.data(case).info.samples, len(rows[case.data])
        if problem := next(filter(None, session.ranks.gather(not_installed(case.backend))), None):
            record.error = problem
            continue
        with _recording_failure(record):
            if where not in placements:
                placements[where] = place(session, case, rows[case.data])
            record.storage = session.ranks.first("sizing the files", partial(placements[where].describe, case))
            trials.append(Trial(session, record, placements[where]))
    return trials


def measure(session: Session, cases: list[Case]) -> list[CaseResult]:
    """Measure ``cases``, which share their caps and seed, and add them to the session's result."""
    cases = [session.resolve(case) for case in cases]
    for name in dict.fromkeys(case.transform for case in cases):
        if name:
            session.ranks.together(f"importing {name}", partial(_check_plugin, name), _IMPORT_SECONDS)
    cases = list(dict.fromkeys(_with_real_backend(session, case) for case in cases))
    records = [CaseResult(config=case) for case in cases]
    session.result.cases += records
    session.console.say(describe_setup(session.result))
    session.save()
    if any(case.decoder == "stock" and "audio" in session.data(case).index.source.kinds.values() for case in cases):
        _import_librosa(session)
    trials = _prepare(session, records, subset.choose(session, cases))
    try:
        _raise_open_files(session, trials)
        gc.freeze()  # a full collection over all that torch imported would stall a random batch
        _interleave(session, trials)
    finally:
        for trial in trials:
            trial.close()
    return records


def _check_plugin(name: str) -> None:
    Plugin(name)
