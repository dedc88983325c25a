"""The lines that put a measured case to use."""

import shlex

from loaderbench.harness.case import Case
from loaderbench.reports.document import Code
from loaderbench.results.schema import CaseResult

_PACKED = "NEW_FOLDER"
_LONGEST_LINE = 92  # which fits 100 columns when it is printed indented


def _call(start: str, arguments: list[str]) -> list[str]:
    line = f"{start}({', '.join(arguments)})"
    return [line] if len(line) <= _LONGEST_LINE else [f"{start}(", *(f"    {argument}," for argument in arguments), ")"]


def is_repacked(record: CaseResult) -> bool:
    """Whether it read a store that was made for the run, which the user must make again to get the same."""
    return bool(record.storage and record.storage.copy and record.config.backend != "files")


def _workers(case: Case) -> list[str]:
    if not case.num_workers:
        return ["num_workers=0"]
    return [f"num_workers={case.num_workers}", f"prefetch_factor={case.prefetch_factor}"]


def data_loader(record: CaseResult) -> Code:
    case, shuffle = record.config, record.storage.shuffle if record.storage else None
    arguments, lines = [f"batch_size={case.batch_size}"], []
    if shuffle == "shards + buffer":
        lines.append("dataset.set_epoch(epoch)  # before each epoch; this shuffles the stream")
    elif shuffle == "shard-local" or (case.bucket and shuffle == "global"):
        bucket = ", bucket=True" if case.bucket else ""
        arguments = [f"batch_sampler=dataset.batch_sampler({case.batch_size}, {case.num_workers}{bucket})"]
    elif shuffle == "global":
        arguments.append("shuffle=True")
    if not case.is_users_loader:
        arguments.append("collate_fn=autocollate")
    arguments += _workers(case)
    if case.pin_memory:
        arguments.append("pin_memory=True")
    if case.num_workers and case.persistent_workers:
        arguments.append("persistent_workers=True")
    if case.num_workers and case.start_method != "fork":
        arguments.append(f"multiprocessing_context={case.start_method!r}")
    if case.num_workers and case.sharing_strategy == "file_system":
        lines.append("torch.multiprocessing.set_sharing_strategy('file_system')")
    return Code([*lines, *_call("DataLoader", ["dataset", *arguments])])


def direct_loader(record: CaseResult) -> Code:
    case, usual = record.config, Case()
    dataset = [repr(_PACKED if is_repacked(record) else case.data), repr(list(case.annotations))]
    for name in ("sample_rate", "channels", "missing", "on_error"):
        if getattr(case, name) != getattr(usual, name):
            dataset.append(f"{name}={getattr(case, name)!r}")
    if case.transform:
        dataset.append(f"transform={case.transform.rpartition(':')[2]}")
    loader = ["dataset", str(case.batch_size), f"shuffle={case.shuffle}", *_workers(case), "equal_steps=True"]
    if case.bucket:
        loader.append("bucket=True")
    return Code(
        [
            "from loaderbench import DirectLoader, GenericDataset",
            *_call("dataset = GenericDataset", dataset),
            *_call("loader = DirectLoader", loader),
            "# It shards by rank itself: leave it out of accelerator.prepare, and move batches yourself.",
        ]
    )


def convert(case: Case) -> Code:
    words = ["loaderbench", "convert", case.data]
    if case.annotations:  # a store needs none named
        words += ["-a", *case.annotations]
    words += ["--backend", case.backend]
    for name in ("missing", "on_error"):
        if getattr(case, name) != getattr(Case(), name):
            words += [f"--{name.replace('_', '-')}", getattr(case, name)]
    return Code([shlex.join([*words, "--to", _PACKED])])
