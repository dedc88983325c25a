"""Reading single files out of a Parquet column that is neither compressed nor encoded, as media usually are.

pyarrow reads all of a row group's column, and copies it twice before a file is a ``bytes``. Such a column is a run of
pages, each with a header, the levels that mark its nulls, and then each value after its length. So the values that
are not wanted can be skipped, and the others are copied once.
"""

import os
from collections.abc import Collection
from typing import Any, BinaryIO

from loaderbench.observer import current

_TRUE, _FALSE, _INT32, _INT64, _BINARY, _STRUCT = 1, 2, 5, 6, 8, 12  # types in Thrift's compact protocol
_PAGE_BYTES, _CHECKSUM, _VERSION_1, _VERSION_2 = 3, 4, 5, 8  # fields of a PageHeader
_ENCODING_1, _ENCODING_2, _LEVEL_BYTES_2 = 2, 4, 5  # fields of a DataPageHeader, and of a DataPageHeaderV2
_PLAIN = 0


def _varint(file: BinaryIO) -> int:
    value = shift = 0
    while (byte := file.read(1)[0]) & 0x80:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
    return value | byte << shift


def _length(file: BinaryIO) -> int:
    return int.from_bytes(file.read(4), "little")


def _struct(file: BinaryIO) -> dict[int, Any]:
    """The integers and the structs in a Thrift struct, by their fields' numbers. Negative integers come out wrong."""
    fields, number = dict[int, Any](), 0
    while head := file.read(1)[0]:
        step, kind = divmod(head, 16)
        number += step
        if not step or kind not in (_TRUE, _FALSE, _INT32, _INT64, _BINARY, _STRUCT):
            raise ValueError("a page's header has an unusual field")
        if kind == _BINARY:
            file.seek(_varint(file), os.SEEK_CUR)
        elif kind not in (_TRUE, _FALSE):
            fields[number] = _struct(file) if kind == _STRUCT else _varint(file) >> 1
    return fields


def _values(file: BinaryIO, end: int, wanted: Collection[int]) -> list[bytes | None]:
    values: list[bytes | None] = []
    while file.tell() < end:
        header = _struct(file)
        page_end = file.tell() + header[_PAGE_BYTES]
        if page := header.get(_VERSION_2):
            encoding, level_bytes = page[_ENCODING_2], page[_LEVEL_BYTES_2]
        else:
            encoding, level_bytes = header[_VERSION_1][_ENCODING_1], _length(file)
        if encoding != _PLAIN or _CHECKSUM in header or page_end > end:
            raise ValueError("the page is not plain")
        at = file.seek(level_bytes, os.SEEK_CUR)
        while at < page_end:
            size = _length(file)
            if (at := at + 4 + size) > page_end:
                break
            if len(values) in wanted:
                values.append(file.read(size))
            else:
                values.append(None)
                file.seek(at)
        if not file.tell() == at == page_end:
            raise ValueError("the values do not fill the page")
    return values


def read(path: str, chunk: Any, count: int, wanted: Collection[int]) -> list[bytes | None] | None:
    """The ``count`` values of a column chunk that are not null, with None for each whose number is not ``wanted``.

    The result is None where the chunk is not that simple, or is damaged. pyarrow then reads it, or says what is wrong.
    """
    if chunk.compression != "UNCOMPRESSED" or chunk.has_dictionary_page:
        return None
    start, end = chunk.data_page_offset, chunk.data_page_offset + chunk.total_compressed_size
    with open(path, "rb", buffering=0) as file:
        try:
            file.seek(start)
            values = _values(file, end, wanted)
        except (LookupError, ValueError, TypeError, OverflowError, RecursionError, OSError):
            return None
    current.tally.bytes_read += sum(4 + len(value or b"") for value in values)
    return values if len(values) == count else None
