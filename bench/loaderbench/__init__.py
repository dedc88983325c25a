"""A distributed dataloading throughput benchmark for PyTorch.

The names in ``__all__`` are public; everything else is internal. They are imported on first use, so
that ``--help`` and reports start without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from loaderbench.columns import DictArray, IntsArray, NamedTupleArray, StringArray
    from loaderbench.data.collate import autocollate, pad_or_trim
    from loaderbench.data.dataset import GenericDataset
    from loaderbench.decoders.file import load_tensor
    from loaderbench.engines.direct.loader import DirectLoader
    from loaderbench.errors import DataError
    from loaderbench.results.storage import load_result
    from loaderbench.studies.benchmark import benchmark

__version__ = "0.1.0"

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
]

_HOMES = {
    "DataError": "errors",
    "DictArray": "columns",
    "DirectLoader": "engines.direct.loader",
    "GenericDataset": "data.dataset",
    "IntsArray": "columns",
    "NamedTupleArray": "columns",
    "StringArray": "columns",
    "autocollate": "data.collate",
    "benchmark": "studies.benchmark",
    "load_result": "results.storage",
    "load_tensor": "decoders.file",
    "pad_or_trim": "data.collate",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
