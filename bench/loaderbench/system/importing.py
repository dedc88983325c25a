"""Importing without the pause that Python's collector would add."""

import gc
from importlib import import_module
from typing import Any


def import_quickly(module: str) -> Any:
    """Import a module with the collector off. A large import would set off a collection of all of torch's objects."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return import_module(module)
    finally:
        if was_collecting:
            gc.enable()
