"""The true length of each sample of a catalog, in seconds or in tokens, found once in a job."""

import hashlib
import warnings
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch.utils._pytree import tree_leaves

from loaderbench.catalog import durations
from loaderbench.catalog.base import Catalog, Tick
from loaderbench.columns import Array
from loaderbench.columns.buffer import Buffer
from loaderbench.errors import DataError, StorageError, printable
from loaderbench.io.files import stamps
from loaderbench.loading.opening import keep_durations
from loaderbench.loading.ranks import measured_together
from loaderbench.loading.stages.pipeline import Pipeline

# The stated durations that are checked: an even spread, which is larger where a header costs little to read, and a
# few more of each kind that is likely to be false.
_SPREAD, _SPREAD_ON_DISK, _OF_EACH_KIND = 64, 1024, 8
_AXES = 3  # the last axes of an array, among which time is looked for
_MOST_CODEBOOKS = 32  # an axis that varies but is never longer may count codebooks or channels

_found: "weakref.WeakKeyDictionary[Catalog, dict[str, Array]]" = weakref.WeakKeyDictionary()


def _measured(catalog: Catalog, field: str, rows: Array, measure: Callable[[Array], Array]) -> Array:
    """``measure(rows)``, with the work shared among those ranks that see the same files."""
    name = hashlib.sha256(ascii((catalog.root, catalog.identity, field, stamps(catalog.some_files()))).encode())
    for array in (*catalog.keys.to_buffers(), rows):
        name.update(array.data)
    return measured_together(name.hexdigest(), rows, measure)


def _spread(rows: Array, count: int) -> Array:
    return rows[np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(np.int64)]


def _rows_to_check(catalog: Catalog, stated: Array) -> Array:
    """A spread of the rows that state a duration, and some of the shortest, the longest and the commonest."""
    rows = np.flatnonzero(stated > 0)
    ordered = rows[np.argsort(stated[rows], kind="stable")]
    values, counts = np.unique(stated[ordered], return_counts=True)
    commonest = np.flatnonzero(stated == values[counts.argmax()])
    odd = [ordered[:_OF_EACH_KIND], ordered[::-1][:_OF_EACH_KIND], _spread(commonest, _OF_EACH_KIND)]
    if (blocks := catalog.blocks) is not None:  # one header costs its whole block, so only a few blocks are looked at
        block_of = partial(blocks.searchsorted, side="right")
        kept = block_of([rows[0], rows[-1], *(each[0] for each in odd)])
        rows, *odd = (each[np.isin(block_of(each), kept)] for each in (rows, *odd))
    is_cheap = catalog.is_on_disk and blocks is None
    # A segment is cut to its stated duration, which therefore cannot be false.
    return catalog.uncut(np.union1d(_spread(rows, _SPREAD_ON_DISK if is_cheap else _SPREAD), np.hstack(odd)))


def _trusted_seconds(catalog: Catalog) -> Array:
    """The durations that a manifest or an index states, with NaN for those that must be measured."""
    if catalog.durations is None:
        return np.full(len(catalog), np.nan, np.float32)
    stated = catalog.durations.array.astype(np.float32)
    stated[(stated <= 0) | np.isinf(stated)] = np.nan
    if np.isnan(stated).all() or not len(rows := _rows_to_check(catalog, stated)):
        return stated
    true = _measured(catalog, f"{catalog.leading} as stated", rows, partial(durations.corrections, catalog))
    if len(false := np.flatnonzero(~np.isnan(true))):
        row = int(rows[false[0]])
        warnings.warn(
            f"The durations in the manifest or the index are false: '{printable(catalog.keys[row])}' lasts "
            f"{true[false[0]]:g} s, not {stated[row]:g} s. All are measured now; index= keeps them for later runs.",
            stacklevel=2,
        )
        stated[catalog.uncut(np.arange(len(catalog)))] = np.nan
    return stated


def _seconds(pipeline: Pipeline, tick: Tick) -> Array:
    seconds = _trusted_seconds(pipeline.catalog)
    if len(unknown := np.flatnonzero(np.isnan(seconds))):
        catalog = replace(pipeline.catalog, durations=Buffer(seconds.copy()))
        measure = partial(durations.seconds_of, catalog, tick=tick)
        seconds[unknown] = _measured(catalog, catalog.leading, unknown, measure)
        if pipeline.index_file and (seconds[unknown] > 0).any():
            keep_durations(catalog, seconds, pipeline.index_file)
    return np.nan_to_num(seconds)


def seconds(pipeline: Pipeline, tick: Tick = lambda samples: None) -> Array:
    """The seconds of each leading sound as it is delivered, and 0 for one that is lacking or cannot be read."""
    found = _found.setdefault(pipeline.catalog, {})
    if "seconds" not in found:
        found["seconds"] = _seconds(pipeline, tick)
    return np.minimum(found["seconds"], pipeline.crop.seconds) if pipeline.crop else found["seconds"]


def take_as_stated(catalog: Catalog) -> None:
    """Go by a catalog's durations without reading a header to check them, if it states one for every sample."""
    if catalog.durations is not None and (catalog.durations.array > 0).all():
        _found.setdefault(catalog, {})["seconds"] = catalog.durations.array.astype(np.float32)


def _last_axes(value: Any) -> list[int]:
    """The sizes of an array's last axes, with 1 for those it lacks. Of a container's arrays, the largest sizes."""
    arrays = [value] if hasattr(value, "shape") else tree_leaves(value)
    shapes = [((1,) * _AXES + tuple(each.shape))[-_AXES:] for each in arrays if getattr(each, "ndim", 0)]
    return [max(sizes) for sizes in zip(*shapes, (0,) * _AXES, strict=True)]


def _shapes(pipeline: Pipeline, name: str, tick: Tick, rows: Array) -> Array:
    """The ``_last_axes`` of one row after another, in a flat array. A row that cannot be read has zeros."""
    catalog, reader = pipeline.catalog, pipeline._replace(crop=None).reader()
    shapes = np.zeros((len(rows), _AXES), np.float32)
    reader.expect(rows)
    for at, row in enumerate(rows.tolist()):
        try:  # reading for a window leaves the sound of a loose file unread
            if (stored := reader.read_for_window(row, catalog.keys[row]).get(name)) is not None:
                shapes[at] = _last_axes(catalog.codecs[name].load(stored, pipeline.options, finish=False))
        except StorageError:
            raise
        except DataError:  # loading the sample will say what is wrong
            pass
        tick(1)
    reader.close()
    return shapes.ravel()


def _along_time(shapes: Array, name: str) -> Array:
    """Each row's size along the axis of time: the last axis, unless that never varies while one other axis does."""
    present = shapes[shapes[:, -1] > 0]
    if not len(present) or np.ptp(present[:, -1]):
        return shapes[:, -1].copy()
    least, most = present.min(axis=0), present.max(axis=0)
    varying = np.flatnonzero((least < most) & (most > min(_MOST_CODEBOOKS, most[-1])))
    if len(varying) > 1:
        raise DataError(
            f"Tokens cannot be counted in '{printable(name)}': its last axis never varies, and several others do. "
            "Save the arrays with time as their last axis, or use batch_size in place of batch_tokens."
        )
    return shapes[:, varying[0] if len(varying) else -1].copy()


def tokens(pipeline: Pipeline, tick: Tick = lambda samples: None) -> Array:
    """The tokens of each sample as it is delivered, in the first annotation that holds arrays."""
    catalog, name = pipeline.catalog, pipeline.catalog.token_field
    assert name is not None
    found = _found.setdefault(catalog, {})
    if "tokens" not in found:
        shapes = _measured(catalog, name, np.arange(len(catalog)), partial(_shapes, pipeline, name, tick))
        found["tokens"] = _along_time(shapes.reshape(-1, _AXES), name)
    if not pipeline.crop or name not in pipeline.crop.together_with:
        return found["tokens"]
    whole = seconds(pipeline._replace(crop=None), tick)
    kept = pipeline.crop.seconds / np.maximum(whole, pipeline.crop.seconds)
    return np.asarray(np.ceil(found["tokens"] * kept))
