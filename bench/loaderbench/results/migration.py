"""Results of earlier schema versions, brought up to date. Every saved field stays as it was."""

from loaderbench.observer import FileCounts
from loaderbench.results.schema import Result, Role, Stage

_ROLES_BY_STAGE: dict[str, Role] = {
    "": "compared",
    "search": "search",
    "confirm": "confirm",
    "as given": "given",
    "warm": "other cache",
    "cold": "other cache",
    "replayed": "ceiling",
    "stages": "probe",
    "in one process": "probe",
    "hop": "probe",
    "flat out": "probe",
}


def _file_counts(files: dict[str, int]) -> FileCounts:
    rates = {int(name.removesuffix(" Hz")): count for name, count in files.items() if name.endswith(" Hz")}
    return FileCounts(files.get("fast", 0), files.get("library", 0), files.get("repaired", 0), rates)


def from_version_1(result: Result) -> None:
    """Version 1 had only names: for a case's role, the counts of files, the stages, and a remedy's case."""
    for case in result.cases:
        case.role = _ROLES_BY_STAGE.get(case.stage, "remedy")
        for epoch in case.epochs:
            for run in epoch.ranks:
                run.decoded = _file_counts(run.files)
                for key, seconds in run.stages.items():
                    stage, _, annotation = key.partition("/")
                    run.stage_times.append(Stage(stage, annotation, seconds))
        if case.summary:
            case.summary.decoded = _file_counts(case.summary.files)
    for remedy in result.diagnosis.remedies if result.diagnosis else ():
        remedy.case = [case.stage for case in result.cases].index(remedy.name)
