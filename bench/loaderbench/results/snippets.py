"""The lines that put a measured case to use."""

import shlex

from loaderbench.case import Case
from loaderbench.results.document import Code
from loaderbench.results.schema import CaseResult

_PACKED = "NEW_FOLDER"


def _call(start: str, arguments: list[str]) -> list[str]:
    line = f"{start}({', '.join(arguments)})"
    return [line] if len(line) <= 92 else [f"{start}(", *(f"    {argument}," for argument in arguments), ")"]


def _workers(case: Case) -> list[str]:
    return [f"num_workers={case.num_workers}", *[f"prefetch_factor={case.prefetch_factor}"] * bool(case.num_workers)]


def data_loader(record: CaseResult) -> Code:
    case = record.config
    arguments = [
        f"batch_size={case.batch_size}",
        *_workers(case),
        *["persistent_workers=True"] * bool(case.num_workers),
    ]
    return Code(_call("DataLoader", ["dataset", *arguments, *["pin_memory=True"] * case.pin_memory]))


def direct_loader(record: CaseResult) -> Code:
    case, usual = record.config, Case()
    dataset = [repr(_PACKED if record.storage and record.storage.copy else case.data), repr(list(case.annotations))]
    for name in ("sample_rate", "channels", "missing", "on_error"):
        if getattr(case, name) != getattr(usual, name):
            dataset.append(f"{name}={getattr(case, name)!r}")
    dataset += [f"transform={case.transform.rpartition(':')[2]}"] if case.transform else []
    loader = ["dataset", str(case.batch_size), f"shuffle={case.shuffle}", *_workers(case), "equal_steps=True"]
    return Code(
        [
            "from loaderbench import DirectLoader, GenericDataset",
            *_call("dataset = GenericDataset", dataset),
            *_call("loader = DirectLoader", loader + ["bucket=True"] * case.bucket),
            "# It shards by rank itself: leave it out of accelerator.prepare, and move batches yourself.",
        ]
    )


def convert(case: Case) -> Code:
    words = ["loaderbench", "convert", case.data, "-a", *case.annotations, "--backend", case.backend]
    for name in ("missing", "on_error"):
        if getattr(case, name) != getattr(Case(), name):
            words += [f"--{name.replace('_', '-')}", getattr(case, name)]
    return Code([shlex.join([*words, "--to", _PACKED])])
