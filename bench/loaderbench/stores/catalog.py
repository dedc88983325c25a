"""Opening a converted dataset as an index."""

import numpy as np

from loaderbench.errors import DataError, describe, printable, suggestion
from loaderbench.io import remote
from loaderbench.stores import implementation, not_remote
from loaderbench.stores.base import Store
from loaderbench.stores.manifest import Manifest, damaged
from loaderbench.tally import Found


def open_store(root: str, manifest: Manifest, names: list[str], missing: str) -> tuple[Store, dict[str, Found]]:
    """No ``names`` means all of the store's annotations."""
    for name in names:
        if name not in manifest.annotations:
            raise DataError(
                printable(f"The store {root} has no annotation '{name}'. It has {', '.join(manifest.annotations)}.")
                + suggestion(name, manifest.annotations)
            )
    if remote.is_url(root) and (problem := not_remote(manifest.backend)):
        raise DataError(f"{printable(root)} is a {manifest.backend} store. {problem} Copy it to a disk.")
    try:
        store: Store = implementation(manifest.backend).Reader(root, manifest, names or list(manifest.annotations))
    except (OSError, LookupError, TypeError) as error:
        raise damaged(root, describe(error)) from None
    presence = store.presence()
    anything, complete = np.logical_or.reduce(list(presence.values())), np.logical_and.reduce(list(presence.values()))
    found = {}
    for name, present in presence.items():
        lacking = np.flatnonzero(anything & ~present)
        examples = [printable(store.keys[row]) for row in lacking[:5].tolist()]
        found[name] = Found(store.kinds[name], [], int(present.sum()), lacking=len(lacking), lacking_examples=examples)
    kept = complete if missing == "drop" else anything
    if not kept.any():
        raise DataError(f"No sample in {printable(root)} has all those annotations. Use --missing keep.")
    if not kept.all():
        store.keep(np.flatnonzero(kept))
    return store, found
