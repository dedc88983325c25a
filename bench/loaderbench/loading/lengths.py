"""The true length of each sample of a catalog, in seconds or in tokens. They are found once in a job."""

import hashlib
import warnings
import weakref
from collections.abc import Callable
from functools import partial

import numpy as np

from loaderbench.catalog import durations
from loaderbench.catalog.base import Catalog, Tick
from loaderbench.columns import Array
from loaderbench.errors import DataError, StorageError
from loaderbench.io.files import stamps
from loaderbench.loading.opening import keep_durations
from loaderbench.loading.ranks import measured_together
from loaderbench.loading.stages.pipeline import Pipeline, token_count

_found: "weakref.WeakKeyDictionary[Catalog, dict[str, Array]]" = weakref.WeakKeyDictionary()


def _measured(catalog: Catalog, field: str, rows: Array, measure: Callable[[Array], Array]) -> Array:
    """Ranks share the work only if they see the same files."""
    name = hashlib.sha256(ascii((catalog.root, catalog.identity, field, stamps(catalog.some_files()))).encode())
    for array in (*catalog.keys.to_buffers(), rows):
        name.update(array.data)
    return measured_together(name.hexdigest(), rows, measure)


def _seconds(pipeline: Pipeline, tick: Tick) -> Array:
    catalog = pipeline.catalog
    seconds = np.full(len(catalog), np.nan, np.float32)
    if catalog.durations is not None:
        seconds[:] = catalog.durations.array
    if len(unknown := np.flatnonzero(np.isnan(seconds))):
        measure = partial(durations.seconds_of, catalog, tick=tick)
        seconds[unknown] = _measured(catalog, catalog.leading, unknown, measure)
        if pipeline.index_file and not np.isnan(seconds[unknown]).all():
            keep_durations(catalog, seconds, pipeline.index_file)
        seconds[unknown] = np.nan_to_num(seconds[unknown])
    return seconds


def seconds(pipeline: Pipeline, tick: Tick = lambda samples: None) -> Array:
    """Of the leading sound as it is delivered, and 0 where that is lacking or cannot be read."""
    found = _found.setdefault(pipeline.catalog, {})
    if "seconds" not in found:
        found["seconds"] = _seconds(pipeline, tick)
    return np.minimum(found["seconds"], pipeline.crop.seconds) if pipeline.crop else found["seconds"]


def _count_tokens(pipeline: Pipeline, name: str, tick: Tick, rows: Array) -> Array:
    catalog, reader = pipeline.catalog, pipeline._replace(crop=None).reader()
    counts, shapes = np.zeros(len(rows), np.float32), set[tuple[int, ...]]()
    reader.expect(rows)
    for at, row in enumerate(rows.tolist()):
        try:  # which leaves the sound of a loose file unread
            if (stored := reader.read_for_window(row, catalog.keys[row]).get(name)) is not None:
                value = catalog.codecs[name].load(stored, pipeline.options, finish=False)
                counts[at] = token_count(value)
                shapes.add(tuple(getattr(value, "shape", ())))
        except StorageError:
            raise
        except DataError:  # loading it will say what is wrong
            pass
        tick(1)
    reader.close()
    if len(shapes) > 1 and len({shape[-1:] for shape in shapes}) == 1:
        warnings.warn(
            f"Tokens are counted along the last axis of '{name}', which never varies, while another axis does. "
            "If time is that other axis, save the arrays with it last.",
            stacklevel=2,
        )
    return counts


def tokens(pipeline: Pipeline, tick: Tick = lambda samples: None) -> Array:
    """Of the first annotation that holds arrays, as it is delivered."""
    catalog, name = pipeline.catalog, pipeline.catalog.token_field
    assert name is not None
    found = _found.setdefault(catalog, {})
    if "tokens" not in found:
        measure = partial(_count_tokens, pipeline, name, tick)
        found["tokens"] = _measured(catalog, name, np.arange(len(catalog)), measure)
    if not pipeline.crop or name not in pipeline.crop.together_with:
        return found["tokens"]
    whole = seconds(pipeline._replace(crop=None), tick)
    kept = pipeline.crop.seconds / np.maximum(whole, pipeline.crop.seconds)
    return np.asarray(np.ceil(found["tokens"] * kept))
