"""Sequences held in a few flat buffers instead of one Python object an item.

Reading a Python object writes its reference count, so a forked DataLoader worker slowly copies every
page of a list. Flat buffers are only read, and stay shared. The idea comes from
Vadim Kantorov's tensor-backed arrays.
"""

from loaderbench.columns.buffer import Array
from loaderbench.columns.ragged import IntsArray, StringArray
from loaderbench.columns.records import DictArray, NamedTupleArray

__all__ = ["Array", "DictArray", "IntsArray", "NamedTupleArray", "StringArray"]
