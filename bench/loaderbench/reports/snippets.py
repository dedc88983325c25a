"""The lines that put a measured case to use."""

import shlex

from loaderbench.harness.case import Case
from loaderbench.reports.document import Code
from loaderbench.results.schema import CaseResult

_PACKED = "NEW_FOLDER"


def _call(start: str, arguments: list[str]) -> list[str]:
    line = f"{start}({', '.join(arguments)})"
    return [line] if len(line) <= 92 else [f"{start}(", *(f"    {argument}," for argument in arguments), ")"]


def _workers(case: Case) -> list[str]:
    return [f"num_workers={case.num_workers}", *[f"prefetch_factor={case.prefetch_factor}"] * bool(case.num_workers)]


def data_loader(record: CaseResult) -> Code:
    case, shuffle = record.config, record.storage.shuffle if record.storage else None
    arguments, lines = [f"batch_size={case.batch_size}"], []
    if shuffle == "shards + buffer":
        lines.append("dataset.set_epoch(epoch)  # before each epoch; this shuffles the stream")
    elif shuffle == "shard-local" or (case.bucket and shuffle == "global"):
        bucket = ", bucket=True" * case.bucket
        arguments = [f"batch_sampler=dataset.batch_sampler({case.batch_size}, {case.num_workers}{bucket})"]
    elif shuffle == "global":
        arguments.append("shuffle=True")
    arguments += ["collate_fn=autocollate"] * (case.engine != "loader") + _workers(case)
    arguments += ["pin_memory=True"] * case.pin_memory
    if case.num_workers:
        arguments += ["persistent_workers=True"] * case.persistent_workers
        arguments += [f"multiprocessing_context={case.start_method!r}"] * (case.start_method != "fork")
        lines += ["torch.multiprocessing.set_sharing_strategy('file_system')"] * (
            case.sharing_strategy == "file_system"
        )
    return Code([*lines, *_call("DataLoader", ["dataset", *arguments])])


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
