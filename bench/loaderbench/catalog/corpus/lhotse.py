"""Lhotse's cuts as rows of a manifest."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from loaderbench.catalog.corpus import jsonl
from loaderbench.catalog.corpus.jsonl import Record
from loaderbench.catalog.corpus.names import ROLE_OF, normal
from loaderbench.catalog.corpus.table import Indexing, Table
from loaderbench.codecs.audio.segment import ALL_CHANNELS
from loaderbench.errors import Refused

_EXPORT = "write it out with cuts.save_audios(), and give the cuts that this returns"


def _source(cut: Record) -> tuple[str, int]:
    """A cut's path or command, and the channel to take from that."""
    recording = cut["recording"]
    if transforms := recording.get("transforms"):
        raise Refused(f"its recording has the transform {transforms[0]['name']}; {_EXPORT}")
    channels = cut["channel"] if isinstance(cut["channel"], list) else [cut["channel"]]
    source = next((each for each in recording["sources"] if channels[0] in each["channels"]), None)
    if source is None or (len(channels) > 1 and channels != source["channels"]):
        raise Refused(f"its channels are neither one of a file's nor all of them; {_EXPORT}")
    if source["type"] not in ("file", "url", "command"):
        raise Refused(f"its audio has the source type {source['type']}; {_EXPORT}")
    path = source["source"].rstrip(" |") + " |" if source["type"] == "command" else source["source"]
    return path, ALL_CHANNELS if channels == source["channels"] else source["channels"].index(channels[0]) + 1


def _row(cut: Record) -> tuple[Record, int]:
    if cut.get("type") not in ("MonoCut", "MultiCut", "Cut"):
        raise Refused(f"it is a {cut['type']}, which is not one stretch of one recording; {_EXPORT}")
    if "recording" not in cut:
        raise Refused("it has no recording; give cuts with audio")
    path, channel = _source(cut)
    supervisions = sorted(cut["supervisions"], key=lambda each: each["start"])
    row = dict(cut.get("custom") or {})
    for each in supervisions[:1]:
        row |= (each.get("custom") or {}) | {name: each.get(name) for name in ("speaker", "language", "gender")}
    row = {name: value for name, value in row.items() if normal(name) not in ROLE_OF}
    if texts := [each["text"] for each in supervisions if each.get("text") is not None]:
        row["text"] = " ".join(texts)
    is_whole = not cut["start"] and cut["duration"] == cut["recording"]["duration"]
    times = {"start": None if is_whole else cut["start"], "duration": cut["duration"]}
    return {"id": cut["id"], "audio": path, **times, **row}, channel


def read(content: bytes, path: str, indexing: Indexing) -> Table:
    channels, unit = [], "item" if jsonl.is_list(content) else "line"

    def rows() -> Iterator[tuple[int, Record]]:
        for number, cut in jsonl.records(content, path, indexing):
            try:
                row, channel = _row(cut)
            except Refused as error:
                indexing.broken(path, number, str(error), unit)
            except (LookupError, TypeError, AttributeError, ValueError) as error:
                indexing.broken(path, number, f"it is not a cut as Lhotse writes them ({error!r})", unit)
            else:
                channels.append(channel)
                yield number, row

    table = jsonl.table_of(rows(), path, indexing, unit)
    return replace(table, layout="Lhotse cuts", empty_start=np.nan, channels=np.array(channels, np.int16))
