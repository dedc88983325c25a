"""Arrow's strings as a catalog's columns, and keys that are unique."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaderbench.catalog.corpus.table import TEXT, as_numpy
from loaderbench.columns import StringArray
from loaderbench.errors import printable


def strings_of(column: Any) -> StringArray:
    """Without a copy. A value that is lacking becomes empty."""
    if not len(column):
        return StringArray()
    _, offsets, values = column.buffers()
    ends = np.frombuffer(offsets, np.int64, len(column) + 1, 8 * column.offset)
    content = np.frombuffer(values or b"", np.uint8)[ends[0] : ends[-1]]
    return StringArray.from_buffers(content, ends - ends[0] if ends[0] else ends)


def joined(*parts: Any) -> Any:
    """Columns and strings, end to end."""
    return pc.binary_join_element_wise(*(pa.scalar(each, TEXT) if type(each) is str else each for each in (*parts, "")))


def without_suffix(paths: Any) -> Any:
    return pc.replace_substring_regex(paths, r"\.[^./]*$", "")


def made_unique(keys: Any, are_sorted: bool = False) -> tuple[Any, list[str]]:
    """Stores need that. A key that comes again gets "#2" and so on, with a warning."""
    if are_sorted:
        again = np.flatnonzero(as_numpy(pc.equal(keys[1:], keys[:-1]))) + 1
    else:
        again = np.flatnonzero(as_numpy(pc.index_in(keys, value_set=keys)) != np.arange(len(keys)))
    if not len(again):
        return keys, []
    names = keys.to_pylist()
    example, taken, counts = names[again[0]], set(names), dict[str, int]()
    for row in again.tolist():
        key = names[row]
        while names[row] in taken:
            counts[key] = counts.get(key, 1) + 1
            names[row] = f"{key}#{counts[key]}"
        taken.add(names[row])
    warning = f"Keys that come again: {len(again):,}, such as '{example}'. Each is a sample, with #2 and so on added."
    return pa.array(names, TEXT), [printable(warning)]
