"""Where samples live. docs/backends.md tells how to add a backend."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

from loaderbench.errors import UsageError, printable, suggestion


class Backend(NamedTuple):
    module: str
    decoded: bool = False  # it stores arrays, not the files' bytes
    library: str | None = None  # what its pip extra, which has the backend's name, installs


BACKENDS = {
    "files": Backend("files"),
    "pt": Backend("pt", decoded=True),
    "pt-shards": Backend("pt_shards", decoded=True),
    "memmap": Backend("memmap", decoded=True),
    "tensordict": Backend("tensordict", decoded=True, library="tensordict"),
    "webdataset": Backend("webdataset", library="webdataset"),
    "lmdb": Backend("lmdb", library="lmdb"),
    "hdf5": Backend("hdf5", decoded=True, library="h5py"),
    "parquet": Backend("parquet", library="pyarrow"),
}


def lookup(name: str) -> Backend:
    if name not in BACKENDS:
        raise UsageError(
            f"There is no backend '{printable(name)}'.{suggestion(name, BACKENDS)} Choose from {', '.join(BACKENDS)}."
        )
    return BACKENDS[name]


def not_installed(name: str) -> str | None:
    """What to tell the user if the backend's library is missing."""
    library = lookup(name).library
    if library is None or find_spec(library):
        return None
    return f"The {name} backend needs the extra loaderbench[{name}]: pip install {library}"


def implementation(name: str) -> ModuleType:
    """The module with the backend's ``Writer`` and ``Reader``."""
    if problem := not_installed(name):
        raise UsageError(problem)
    return import_module(f"{__name__}.{BACKENDS[name].module}")
