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
    remote: bool = False  # it can be read from object storage


BACKENDS = {
    "files": Backend("files", remote=True),
    "pt": Backend("pt", decoded=True, remote=True),
    "pt-shards": Backend("pt_shards", decoded=True, remote=True),
    "memmap": Backend("memmap", decoded=True),
    "tensordict": Backend("tensordict", decoded=True, library="tensordict"),
    "webdataset": Backend("webdataset", library="webdataset", remote=True),
    "lmdb": Backend("lmdb", library="lmdb"),
    "hdf5": Backend("hdf5", decoded=True, library="h5py"),
    "parquet": Backend("parquet", library="pyarrow", remote=True),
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


def not_remote(name: str) -> str | None:
    """What to tell the user if the backend does not suit object storage."""
    suited = ", ".join(other for other, backend in BACKENDS.items() if backend.remote)
    return (
        None
        if lookup(name).remote
        else f"It maps or seeks in local files, so it does not suit a URL. These do: {suited}."
    )


def implementation(name: str) -> ModuleType:
    """The module with the backend's ``Writer`` and ``Reader``."""
    if problem := not_installed(name):
        raise UsageError(problem)
    return import_module(f"{__name__}.{BACKENDS[name].module}")
