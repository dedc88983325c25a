"""A user's function, named on the command line as MOD:FUNC."""

import functools
import importlib
import os
import sys
from typing import Any

from loaderbench.errors import UsageError, describe, printable, suggestion


class Plugin:
    """Pickles as its name, so that lambdas and closures reach spawned workers too."""

    def __init__(self, name: str) -> None:
        self.name = name
        module, _, attribute = name.rpartition(":")
        if not module or not attribute:
            raise UsageError(f"Cannot read '{printable(name)}'. Write MODULE:FUNCTION or FILE.py:FUNCTION.")
        folder = os.getcwd()
        if module.endswith(".py"):
            folder, module = os.path.split(os.path.abspath(module[:-3]))
        if folder not in sys.path:
            sys.path.append(folder)
        try:
            imported = importlib.import_module(module)
        except Exception as error:
            raise UsageError(
                printable(f"Cannot import {name} ({describe(error)}). ")
                + "The module must be installed, in the current folder, or given as FILE.py."
            ) from None
        try:
            self.function: Any = functools.reduce(getattr, attribute.split("."), imported)
        except AttributeError:
            raise UsageError(
                printable(f"{module} has no '{attribute}'.{suggestion(attribute, dir(imported))}")
            ) from None
        if not callable(self.function):
            raise UsageError(f"{printable(name)} is a {type(self.function).__name__}. Name a function.")

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return Plugin, (self.name,)
