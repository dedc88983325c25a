"""Tables to a catalog: picking their columns, checking their times, and giving each row a key."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaderbench.catalog.corpus import commands, paths
from loaderbench.catalog.corpus.base import Column
from loaderbench.catalog.corpus.keys import joined, made_unique, strings_of, without_suffix
from loaderbench.catalog.corpus.manifest import ManifestCatalog
from loaderbench.catalog.corpus.names import ROLE_OF, TIMES, normal, pick, with_role
from loaderbench.catalog.corpus.table import JSON, TEXT, Indexing, Table, as_numpy, as_seconds, as_text
from loaderbench.catalog.summary import AnnotationSummary
from loaderbench.codecs.registry import codec_for
from loaderbench.columns import Array
from loaderbench.columns.buffer import Buffer
from loaderbench.errors import DataError, printable
from loaderbench.io.urls import refuse_secrets

_VALUES_LOOKED_AT = 20  # to tell a column of paths from one of words
_MOST_SECONDS = 1e7  # four months
_LEAST_RATE = 500  # of times that count frames or milliseconds
_PART_OF_A_FILE = re.compile(r"(start|begin|offset)_\w+|channels?(_id|_selector)?")
_TO_THE_END = -1  # as Kaldi writes it


def _file_kind(table: Table, name: str, column: str, indexing: Indexing) -> str | None:
    """The kind of the files that a column names; None if it holds values."""
    role, values = ROLE_OF.get(normal(column)), table.columns[column]
    if (role in ("text", "id", *TIMES) and column not in table.path_columns) or values.type == pa.float64():
        return None
    if values.type == JSON and "audio" in (role, name) and (values[0].as_py() or b"").startswith((b"[", b"{")):
        raise DataError(
            printable(f"The column '{column}' of {table.path} holds lists or records, not the names of audio files. ")
            + "From Lhotse, give cuts; from datasets, cast it to Audio and save Parquet."
        )
    if values.type == JSON and role != "audio":
        return None
    some = [text.strip() for text in as_text(values.drop_null()[:_VALUES_LOOKED_AT]).to_pylist()]
    codecs = [codec_for(text, indexing.reading.own_suffixes) for text in some if text]
    if role == "audio" or name == "audio":
        return codecs[0].kind if codecs and codecs[0] else "audio"
    return codecs[0].kind if codecs and codecs[0] and all(codecs) else None


def _as_paths(column: Any) -> Any:
    names = pc.utf8_trim_whitespace(as_text(column))
    is_empty = pc.equal(pc.binary_length(names), 0)
    return pc.if_else(is_empty, None, names) if pc.any(is_empty).as_py() else names


def _times(table: Table, durations_bind: bool, indexing: Indexing) -> Table:
    """Add /seconds, and /start if rows are stretches. A start of NaN is a whole file; such seconds run to the end."""
    named = {role: column for role in TIMES if (column := with_role(role, table.columns))}
    times = {role: as_seconds(table.columns[column]) for role, column in named.items()}
    start, seconds, end = (times.get(role, np.full(len(table), np.nan)) for role in TIMES)
    if np.isnan(start).all() and np.isnan(end).all():
        is_usable = (seconds > 0) & (seconds < _MOST_SECONDS)
        table = replace(table, columns=table.columns | {"/seconds": pa.array(np.where(is_usable, seconds, np.nan))})
        return table.without(np.isinf(seconds) & durations_bind, lambda row: "its duration is no number", indexing)
    empty_start = 0.0 if np.isnan(start).all() else table.empty_start
    start = np.where(np.isnan(start) & ~(np.isnan(seconds) & np.isnan(end)), empty_start, start)
    with np.errstate(invalid="ignore"):  # infinity less infinity
        in_frames = (seconds > 0) & (end - start > _LEAST_RATE * seconds)  # as SpeechBrain has them
        seconds = np.where(np.isnan(end), seconds, np.where(end == _TO_THE_END, np.nan, end - start))
    bad = in_frames | (start < 0) | (start > _MOST_SECONDS) | (seconds <= 0) | (seconds > _MOST_SECONDS)
    table = replace(table, columns=table.columns | {"/start": pa.array(start), "/seconds": pa.array(seconds)})

    def cause(row: int) -> str:
        written = (f"{name} {as_text(table.columns[name][row : row + 1])[0].as_py()}" for name in named.values())
        return f"its times ({', '.join(written)}) are not a stretch in seconds"

    return table.without(bad, cause, indexing)


def _keys(table: Table, main: str | None) -> tuple[Any, str | None]:
    """The keys; and a suffix, if adding that to each gives the path in the ``main`` column."""
    ids = as_text(table.columns[column]) if (column := with_role("id", table.columns)) else None
    if ids is not None and (ids := _as_paths(ids)).null_count == 0:
        return ids, None
    suffix = None
    if main is None or table.columns[main].null_count:
        keys = pc.utf8_lpad(pa.array(table.lines).cast(TEXT), len(str(table.lines.max())), "0")
    else:
        names = table.columns[main]
        suffix = "." + names[0].as_py().rpartition(".")[2]
        if "/" not in suffix and pc.all(pc.ends_with(names, suffix)).as_py():  # ten times faster than a pattern
            keys = pc.binary_slice(names.view(JSON), 0, -len(suffix.encode())).view(TEXT)
        else:
            keys, suffix = without_suffix(names), None
    if "/start" in table.columns:
        keys, suffix = joined(keys, "@", pa.array(np.nan_to_num(as_numpy(table.columns["/start"]))).cast(TEXT)), None
    return (keys, suffix) if ids is None else (pc.coalesce(ids, keys), None)


class _PickedTable:
    """One table with its columns picked and checked. ``columns`` has those that the catalog will keep, and "/key"."""

    def __init__(self, table: Table, indexing: Indexing) -> None:
        if not len(table):
            raise DataError(
                f"{printable(table.path)} has no sample. {' '.join(indexing.warnings()) or 'Check the file.'}"
            )
        self.layout, self.path = table.layout, table.path
        self.picked = pick([*table.columns, *table.names], indexing.annotations, table.path)
        for column in self.picked.values():
            table.columns.setdefault(column, pa.nulls(len(table), TEXT))
        self.kinds = {name: _file_kind(table, name, column, indexing) for name, column in self.picked.items()}
        files = [self.picked[name] for name, kind in self.kinds.items() if kind]
        sounds = [self.picked[name] for name, kind in self.kinds.items() if kind == "audio"]
        main = with_role("audio", table.columns) or next(iter(sounds + files), None)  # which times and keys refer to
        self.durations_bind = main is not None and normal(main) == "audio_filepath"  # as NeMo has it
        table = self._checked(table, main, files, indexing)
        self.cut = next((name for name in self.picked if self.picked[name] == main and main in sounds), None)
        if with_role("start", table.columns):
            whole = [column for column in sounds if column != main]
            indexing.remarks += [
                f"The times are taken for those of '{main}', so '{each}' is loaded whole." for each in whole
            ]
        if self.cut and not with_role("start", table.columns):
            indexing.remarks += [
                f"The column '{each}' is not used: whole files are loaded. For segments, give start and end in seconds."
                for each in table.names
                if _PART_OF_A_FILE.fullmatch(normal(each))
            ][:1]
        keys, self.key_suffix = _keys(table, main)
        self.named_by_key = [name for name, column in self.picked.items() if column == main and self.key_suffix]
        self.columns: dict[str, Any] = {"/key": keys}
        self.files: dict[str, tuple[str, str]] = {}  # the base and the suffix of each annotation that has files
        for name, column in self.picked.items():
            self._add(name, column, table, indexing)
        if self.cut:
            self.columns |= {name: table.columns[name] for name in ("/start", "/seconds") if name in table.columns}
            for name, values in (("/channel", table.channels), ("/rate", table.rates)):
                if values is not None and values.any():
                    self.columns[name] = pa.array(values)

    def _checked(self, table: Table, main: str | None, files: list[str], indexing: Indexing) -> Table:
        for column in dict.fromkeys(files if main is None else [main, *files]):
            table.columns[column] = _as_paths(table.columns[column])
            _refuse_secrets(table.columns[column])
            has_nul = pc.match_substring(table.columns[column], "\0") if _may_have_nul(table.columns[column]) else None
            if has_nul is not None:
                table = table.without(as_numpy(has_nul.fill_null(False)), lambda row: "its path holds a NUL", indexing)
        if main in files:
            if not table.may_lack_audio:
                table = table.without(
                    as_numpy(table.columns[main].is_null()), lambda row: f"it has no {main}", indexing
                )
            table = _times(commands.resolved(table, main, indexing), self.durations_bind, indexing)
        if not len(table):
            raise DataError(f"{printable(table.path)} has no sample. {' '.join(indexing.warnings())}")
        return table

    def _add(self, name: str, column: str, table: Table, indexing: Indexing) -> None:
        values = table.columns[column]
        if self.kinds[name] and values.null_count < len(values):
            values, base, suffix, rewritten = paths.settled(values, table.path, indexing)
            self.files[name] = f"{base}/", suffix
            if rewritten and name in self.named_by_key:
                self.named_by_key.remove(name)
        elif ROLE_OF.get(normal(column)) == "text":
            values = as_text(values)
        self.columns[name] = values


def _may_have_nul(column: Any) -> bool:
    """Whether a column's bytes have a NUL, which is far quicker to tell than whether each value has."""
    return not strings_of(column).to_buffers()[0].all()


def _refuse_secrets(names: Any) -> None:
    """Keys and messages are made of paths, so a manifest's URLs may hold no more than a root."""
    text = strings_of(names).to_buffers()[0]
    if (text == ord("@")).any() or (text == ord("?")).any():
        for name in names.filter(pc.match_substring_regex(names, "://.*[@?]")).to_pylist():
            refuse_secrets(name, is_file=True)


def _together(parts: list[_PickedTable]) -> _PickedTable:
    """Several tables as one. Each has settled its own paths, so those are made absolute."""
    first = parts[0]
    if len(parts) == 1:
        return first
    for part in parts:
        if (part.kinds, part.files.keys(), part.cut) != (first.kinds, first.files.keys(), first.cut):
            raise DataError(printable(f"{part.path} has other columns than {first.path}. Pick the same with -a."))
        for name, (base, suffix) in part.files.items():
            names = part.columns[name]
            is_absolute = pc.match_substring_regex(names, r"^(/|[A-Za-z][\w+.-]+://)")
            part.columns[name] = joined(pc.if_else(is_absolute, names, joined(base, names)), suffix)
    blanks = {"/start": np.nan, "/channel": np.int16(0), "/rate": np.int32(0)}
    columns = {}
    for name in dict.fromkeys(name for part in parts for name in part.columns):
        pieces = [
            part.columns[name] if name in part.columns else pa.array(np.full(len(part.columns["/key"]), blanks[name]))
            for part in parts
        ]
        if len({piece.type for piece in pieces}) > 1:
            raise DataError(printable(f"The manifests differ in whether '{name}' holds text. Save them alike."))
        columns[name] = pa.concat_arrays(pieces)
    first.columns, first.named_by_key, first.files = columns, [], dict.fromkeys(first.files, ("", ""))
    return first


def catalog_of(tables: list[Table], indexing: Indexing, missing: str, **common: Any) -> ManifestCatalog:
    """The catalog of some tables, with the samples in the order of the tables' rows."""
    rows = _together([_PickedTable(table, indexing) for table in tables])
    if rows.cut and "/start" in rows.columns:  # a recording's segments go together, so that a subset has few files
        recordings = pc.dictionary_encode(rows.columns[rows.cut].fill_null("")).indices
        order = np.argsort(as_numpy(recordings), kind="stable")
        rows.columns = {name: column.take(order) for name, column in rows.columns.items()}
    keys, warnings = made_unique(rows.columns.pop("/key"))
    times = {name: as_numpy(column) for name, column in rows.columns.items() if name[0] == "/"}
    columns: dict[str, Column] = {}
    lists, summaries, values, shared = {}, {}, {}, False
    present: dict[str, Array] = {}
    for name, column in rows.picked.items():
        cells = rows.columns[name]
        present[name] = as_numpy(cells.is_valid())
        summaries[name] = AnnotationSummary(
            rows.kinds[name] or ("array" if cells.type == JSON else "text"), [], 0, column=printable(column)
        )
        if name not in rows.files:
            values[name] = cells.type == JSON
        if name in rows.files and name in rows.named_by_key and not warnings:
            rows.files[name] = rows.files[name][0], f"{rows.key_suffix}{rows.files[name][1]}"
        elif name == rows.cut and "/start" in times:  # each recording's path is kept once
            coded = pc.dictionary_encode(cells.fill_null(""))
            columns[name], lists[name] = Buffer(as_numpy(coded.indices)), strings_of(coded.dictionary)
            shared = len(lists[name]) < len(keys)
        else:
            columns[name] = strings_of(cells)
    if "/start" in times:
        columns |= {"/start": Buffer(times["/start"]), "/seconds": Buffer(times["/seconds"])}
    if "/channel" in times or "/rate" in times:
        columns |= {name: Buffer(times.get(name, np.zeros(len(keys), np.int16))) for name in ("/channel", "/rate")}
    seconds = times.get("/seconds")
    catalog = ManifestCatalog(
        **common,
        keys=strings_of(keys),
        annotations=summaries,
        columns=columns,
        lists=lists,
        durations=None if seconds is None or np.isnan(seconds).all() else Buffer(seconds),
        description=f"{rows.layout} of segments" if "/start" in times else rows.layout,
        shared_files=shared,
        settings={"files": {}, "values": values, "cut": rows.cut, "durations_bind": rows.durations_bind},
    )
    for name, (base, suffix) in rows.files.items():
        catalog.settings["files"][name] = [base.removeprefix(f"{catalog.folder}/"), suffix]
    return catalog.completed(present, missing, indexing.warnings() + warnings)
