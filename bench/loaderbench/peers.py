"""The name that users give for other projects' loaders: ``--loader loaderbench.peers:NAME``."""

from loaderbench.harness.peers import NAMES, __dir__, __getattr__

__all__ = ["NAMES", "__dir__", "__getattr__"]
