"""A distributed dataloading throughput benchmark for PyTorch.

The names in ``__all__`` are public; everything else is internal. They are imported on first use, so
that ``--help`` and reports start without torch.
"""

from typing import TYPE_CHECKING, Any

from loaderbench.system.importing import import_quickly

if TYPE_CHECKING:
    from loaderbench.codecs.file import load_tensor
    from loaderbench.columns import DictArray, IntsArray, NamedTupleArray, StringArray
    from loaderbench.errors import DataError
    from loaderbench.harness.studies.benchmark import benchmark
    from loaderbench.harness.watch.watched import watch
    from loaderbench.loading.dataset import GenericDataset
    from loaderbench.loading.loader import DirectLoader
    from loaderbench.loading.stages.collate import autocollate, pad_or_trim
    from loaderbench.results.storage import load_result

__version__ = "0.2.0"

__all__ = [
    "DataError",
    "DictArray",
    "DirectLoader",
    "GenericDataset",
    "IntsArray",
    "NamedTupleArray",
    "StringArray",
    "autocollate",
    "benchmark",
    "load_result",
    "load_tensor",
    "pad_or_trim",
    "watch",
]

_HOMES = {
    "DataError": "errors",
    "DictArray": "columns",
    "DirectLoader": "loading.loader",
    "GenericDataset": "loading.dataset",
    "IntsArray": "columns",
    "NamedTupleArray": "columns",
    "StringArray": "columns",
    "autocollate": "loading.stages.collate",
    "benchmark": "harness.studies.benchmark",
    "load_result": "results.storage",
    "load_tensor": "codecs.file",
    "pad_or_trim": "loading.stages.collate",
    "watch": "harness.watch.watched",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_quickly(f"{__name__}.{_HOMES[name]}"), name)
