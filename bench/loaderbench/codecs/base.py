"""What a codec is. docs/architecture.md tells how to add one."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch

from loaderbench.codecs.options import Options
from loaderbench.codecs.tensors import to_tensor
from loaderbench.errors import DataError, Refused, UsageError, describe_briefly, unreadable


class Encoded(NamedTuple):
    """A file's bytes, and its name, which ends in its suffix."""

    content: bytes
    name: str
    is_on_disk: bool = False  # its name is a path on a local disk, so that reading it again costs little
    is_unicode: bool = False  # as all text in a store is, whatever the encoding of the files that it was made from


def last_suffix(name: str) -> str:
    return name[name.rfind(".") :].lower() if "." in name else ""


def _blamed(error: Exception, stored: Any, key: str) -> DataError:
    """On a damaged file the libraries raise errors of nearly any type."""
    cause = error if isinstance(error, Refused) else f"it is damaged ({describe_briefly(error)})"
    return unreadable(stored.name if type(stored) is Encoded else key, cause)


class Codec(ABC):
    """One kind of file. A subclass needs only ``kind``, ``suffixes`` and ``decode``."""

    kind: str  # stores, indexes and results keep this name, so it never changes
    suffixes: tuple[str, ...]  # in lower case, with their dot

    @abstractmethod
    def decode(self, file: Encoded, options: Options) -> Any:
        """What the file holds. Raise Refused with the cause if it cannot be used.

        That is a string, a NumPy array, which may be a view of the file's bytes, or tensors in dicts, lists and
        tuples. A codec that returns anything else must override ``finish``, ``compact`` and the record methods.
        """

    def conform(self, value: Any, options: Options) -> Any:
        """Apply the options to a value from ``decode`` or from a store."""
        return value

    def finish(self, value: Any) -> Any:
        """Make the last copy, so that the sample owns its value."""
        return to_tensor(value) if type(value) is np.ndarray else value

    def empty(self) -> Any:
        """The value for a sample that lacks the annotation."""
        return torch.empty(0)

    def load(self, stored: Any, options: Options, key: str = "", finish: bool = True) -> Any:
        """The value that a sample gets, from an Encoded file or from what a store holds decoded."""
        try:
            value = self.decode(stored, options) if type(stored) is Encoded else stored
            value = self.conform(value, options)
            return self.finish(value) if finish else value
        except UsageError:
            raise
        except Exception as error:
            raise _blamed(error, stored, key) from error

    # How it is stored.

    def is_changed_by(self, value: Any, options: Options) -> bool:
        """Whether a conversion with these options must store the conformed value, and not the original file."""
        return False

    def compact(self, value: Any) -> Any:
        """The value for a store of arrays."""
        return self.finish(value)

    def encode(self, value: Any) -> Encoded:
        """A file that decodes to ``value``, for a store of files when there is no original to keep."""
        raise UsageError(f"Decoded '{self.kind}' values cannot be made files again. Convert from the original folders.")

    def to_record(self, value: Any) -> Any:
        """A compact value as what ``torch.load(weights_only=True)`` accepts."""
        return value

    def from_record(self, record: Any) -> Any:
        return record

    def for_store(self, stored: Any, options: Options, as_arrays: bool, key: str) -> Any:
        """What a store keeps. A file is decoded even if it is kept as it is, so that a bad one is found now."""
        is_file = type(stored) is Encoded
        try:
            value = self.decode(stored, options) if is_file else stored
            changed = self.is_changed_by(value, options)
            value = self.compact(self.conform(value, options) if changed else value)
            if as_arrays:
                return value
            return stored if is_file and not changed else self.encode(value)
        except UsageError:
            raise
        except Exception as error:
            raise _blamed(error, stored, key) from error
