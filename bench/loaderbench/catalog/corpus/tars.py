"""Other people's tar shards, as WebDataset has them: indexed once, and then read by byte range."""

import contextlib
import tarfile
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from loaderbench.catalog.annotations import is_hidden
from loaderbench.catalog.base import Footprint, Sharding
from loaderbench.catalog.corpus import jsonl
from loaderbench.catalog.corpus.base import Column, CorpusCatalog, as_value
from loaderbench.catalog.corpus.keys import made_unique, strings_of
from loaderbench.catalog.corpus.names import ROLE_OF, NoColumn, normal, pick
from loaderbench.catalog.corpus.table import TEXT, Indexing
from loaderbench.catalog.reader import Reader, ReadOptions
from loaderbench.catalog.summary import AnnotationSummary
from loaderbench.catalog.tar_reader import Member, TarReader, Tars, open_tar
from loaderbench.codecs.base import Encoded, last_suffix
from loaderbench.codecs.registry import codec_for
from loaderbench.columns import Array, StringArray
from loaderbench.columns.buffer import Buffer
from loaderbench.errors import DataError, printable, some, unreadable
from loaderbench.io import remote
from loaderbench.io.files import library_input, stamps
from loaderbench.io.ranged import read_range
from loaderbench.observer import lap
from loaderbench.system.threads import in_parallel

_REQUEST_BYTES = 4 * 2**20  # headers are all through a tar, so from a server it is read from front to back
_MOST_PADDING = 2**20
_MOST_FIELDS = 50  # with more, the dots in the names are part of the keys
_JSON_LOOKED_AT = 20  # members, for the keys that they have


def _damaged(path: str, cause: object) -> DataError:
    return DataError(printable(f"Cannot index {path}: {cause}. Fetch it again, or leave it out of the pattern."))


def _listed(file: BinaryIO, path: str, size: int, indexing: Indexing) -> list[Member]:
    members: dict[str, Member] = {}
    with open_tar(file) as archive:
        while info := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            name = info.name.removeprefix("./")
            indexing.tick(1)
            if info.isdir() or any(map(is_hidden, name.split("/"))):
                continue
            if name in members:
                raise _damaged(path, f"it holds {name} twice")
            if info.islnk() and (target := members.get(info.linkname.removeprefix("./"))):
                members[name] = target._replace(name=name)
            elif info.isreg() and not info.issparse():
                members[name] = Member(name, info.offset_data, info.size)
            else:
                raise _damaged(path, f"{name} is a link or a sparse file, not the sample itself")
        end = archive.offset
    # tarfile ends without a word at a damaged header, and at the end of the first of two joined tars.
    if size - end < tarfile.BLOCKSIZE:
        raise _damaged(path, "it is cut short")
    file.seek(end)
    if size - end > _MOST_PADDING or file.read().strip(b"\0"):
        raise _damaged(path, f"it is damaged at byte {end:,}, or another tar is joined to it there")
    return list(members.values())


def _members(path: str, indexing: Indexing) -> list[Member]:
    if (stamp := stamps([path])[0]) is None:
        raise _damaged(path, "it is not there")
    try:
        source = library_input(path, stamp.size, _REQUEST_BYTES)
        with open(source, "rb") if isinstance(source, str) else source as file:
            if file.read(2) == b"\x1f\x8b":
                raise DataError(f"{printable(path)} is gzipped, so its samples cannot be read one by one. Unpack it.")
            file.seek(0)
            return _listed(file, path, stamp.size, indexing)
    except DataError:
        raise
    except (tarfile.TarError, OSError, ValueError) as error:
        raise _damaged(path, getattr(error, "strerror", None) or f"it is not a whole tar ({error})") from None


def _split(name: str, at_last_dot: bool) -> tuple[str, str]:
    """A member's key, and its field, such as "mp3" or "clean.wav"."""
    folder, slash, base = name.rpartition("/")
    stem, dot, field = base.rpartition(".") if at_last_dot else base.partition(".")
    return (folder + slash + stem, field.lower()) if dot else (name, "")


def _splits_at_last_dot(members: list[Member], indexing: Indexing) -> bool:
    """Whether keys have dots, as WeNet and NeMo write them. WebDataset ends a key at its first dot."""
    if any("." in (each.pattern or each.name) for each in indexing.annotations):
        return False
    stems = [_split(member.name, True)[0] for member in members]
    fields = {_split(member.name, False)[1] for member in members}
    are_numbered = any(field[:1].isdigit() and "." in field for field in fields)  # as in rec.1.wav
    return 2 * len(set(stems)) <= len(stems) or len(fields) > _MOST_FIELDS or are_numbered


class _Choice(NamedTuple):
    """Where an annotation is in each sample."""

    column: str
    kind: str
    field: str  # without its suffix, since one column may be WAV here and FLAC there; or all of it
    json_key: str | None = None

    def takes(self, field: str, own: tuple[str, ...]) -> bool:
        if self.field.endswith("*"):
            codec = codec_for(f".{field}", own)
            return field.rpartition(".")[0] == self.field[:-1] and codec is not None and codec.kind == self.kind
        return field == self.field


def _choices(path: str, members: list[Member], at_last_dot: bool, indexing: Indexing) -> dict[str, _Choice]:
    """Where each annotation is, by the first shard. Columns are fields, with or without suffixes, and JSON keys."""
    fields = sorted({_split(member.name, at_last_dot)[1] for member in members})
    columns: dict[str, _Choice] = {}
    for field in fields:
        if codec := codec_for(f".{field}", indexing.reading.own_suffixes):
            stem = field.rpartition(".")[0]
            columns[field] = _Choice(field, codec.kind, field)
            if stem or codec.kind in ("audio", "image"):
                any_suffix = _Choice(field, codec.kind, f"{stem}*" if codec.kind != "text" else field)
                columns.setdefault(stem or codec.kind, any_suffix)
    for member in [each for each in members if _split(each.name, at_last_dot)[1] == "json"][:_JSON_LOOKED_AT]:
        content = read_range(path, member.start, member.size)
        with contextlib.suppress(ValueError, AttributeError):
            for key, value in jsonl.parse(content).items():
                if ROLE_OF.get(normal(key)) != "audio":  # which names where the sound came from
                    is_text = isinstance(value, str) or ROLE_OF.get(normal(key)) == "text"
                    columns.setdefault(key, _Choice(f"{key} in json", "text" if is_text else "array", "json", key))
    sounds = [name for name, each in columns.items() if each.kind == "audio" and each.field.endswith("*")]
    if len(sounds) == 1:
        columns.setdefault("audio", columns[sounds[0]])
    try:
        return {name: columns[column] for name, column in pick(columns, indexing.annotations, path).items()}
    except NoColumn as error:
        if unknown := [field for field in fields if field and field not in columns]:
            raise NoColumn(f"{error} No decoder reads its {some(unknown)} members: give one with --codec.") from None
        raise


@dataclass(frozen=True, kw_only=True, eq=False)
class TarCatalog(CorpusCatalog, Tars):
    """Samples are in the shards' order. Each annotation has the columns NAME/start, NAME/size and NAME/suffix."""

    layout = "tars"

    def reader(self, options: ReadOptions) -> Reader:
        return TarReader(self, self.sharding.blocks, options, in_bulk=False)

    def shard(self, row: int) -> str:
        return self.full(self.lists["shards"]._item(self.numbers("/shard").item(row)))

    def members(self, row: int, key: str, stretch: bytes = b"") -> dict[str, Member]:
        suffixes = self.settings["suffixes"]
        return {
            name: Member(
                key + suffixes[self.numbers(f"{name}/suffix").item(row)], self.numbers(f"{name}/start").item(row), size
            )
            for name in self.annotations
            if (size := self.numbers(f"{name}/size").item(row)) >= 0
        }

    def value(self, annotation: str, content: bytes, name: str) -> Any:
        if (key := self.settings["json_keys"][annotation]) is None:
            return Encoded(content, name)
        try:
            record = jsonl.parse(content)
        except ValueError as error:
            raise unreadable(name, f"it is not JSON ({error})") from None
        if not isinstance(record, dict) or record.get(key) is None:
            raise unreadable(name, f"it has no '{key}'")
        value = str(record[key]).strip() if self.annotations[annotation].kind == "text" else as_value(record[key])
        lap("decode")
        return value

    def entry(self, row: int, key: str) -> dict[str, str]:
        return {name: f"{member.name} in {self.shard(row)}" for name, member in self.members(row, key).items()}

    @cached_property
    def sharding(self) -> Sharding:
        blocks = self.runs("/shard")
        return Sharding(blocks, np.arange(len(blocks) - 1))

    def files(self, rows: Array) -> list[str]:
        return [self.full(self.lists["shards"][number]) for number in np.unique(self.numbers("/shard")[rows]).tolist()]

    def stored_sizes(self, rows: Array) -> Array:
        return np.asarray(self.numbers(f"{self.leading}/size")[rows].clip(0))

    def footprint(self) -> Footprint:
        size = sum(int((self.numbers(f"{name}/size") + tarfile.BLOCKSIZE).sum()) for name in self.annotations)
        return Footprint(size, len(self.sharding.files))


def _samples(
    path: str, members: list[Member], choices: dict[str, _Choice], at_last_dot: bool, indexing: Indexing
) -> dict[str, dict[str, Member]]:
    """Each sample's members by annotation. They may stand anywhere in the shard."""
    samples: dict[str, dict[str, Member]] = {}
    takers: dict[str, list[str]] = {}
    for member in members:
        key, field = _split(member.name, at_last_dot)
        if field not in takers:
            takers[field] = [name for name, each in choices.items() if each.takes(field, indexing.reading.own_suffixes)]
        for name in takers[field]:
            if (other := samples.setdefault(key, {}).setdefault(name, member)) is not member:
                both = f"{other.name} and {member.name}"
                raise DataError(printable(f"{path} has both {both}. Pick one, as in -a {name}={field}"))
    others = [each.name for each in members if _split(each.name, at_last_dot)[0] not in samples]
    kinds = {each.kind for each in choices.values()}
    if not indexing.remarks and (
        lost := [name for name in others if (codec := codec_for(name)) and codec.kind in kinds]
    ):
        indexing.remarks.append(f"Some members belong to no sample and are left out, such as {lost[0]} in {path}.")
    return samples


def catalog_of(paths: list[str], indexing: Indexing, missing: str, **common: Any) -> TarCatalog:
    indexing.files += paths
    first = _members(paths[0], indexing)
    at_last_dot = _splits_at_last_dot(first, indexing)
    choices, suffixes = _choices(paths[0], first, at_last_dot, indexing), dict[str, int]()
    keys, counts, pieces = [], [], {name: list[Array]() for name in choices}
    jobs = remote.THREADS if remote.is_url(paths[0]) else 1
    listings = in_parallel(lambda path: first if path == paths[0] else _members(path, indexing), paths, jobs)
    for path, members in zip(paths, listings, strict=True):
        samples = _samples(path, members, choices, at_last_dot, indexing)
        keys.append(pa.array(list(samples), TEXT))
        counts.append(len(samples))
        for name in choices:
            found = [sample.get(name, Member("", 0, -1)) for sample in samples.values()]
            rows = [(start, size, suffixes.setdefault(last_suffix(file), len(suffixes))) for file, start, size in found]
            pieces[name].append(np.array(rows, np.int64).reshape(-1, 3))
    columns: dict[str, Column] = {"/shard": Buffer(np.repeat(np.arange(len(paths), dtype=np.int32), counts))}
    for name in choices:
        start, size, suffix = np.concatenate(pieces.pop(name)).T
        columns |= {f"{name}/start": Buffer(start.copy()), f"{name}/size": Buffer(size.copy())}
        columns[f"{name}/suffix"] = Buffer(suffix.astype(np.uint8))
    unique, warnings = made_unique(pa.concat_arrays(keys))
    catalog = TarCatalog(
        **common,
        keys=strings_of(unique),
        annotations={
            name: AnnotationSummary(each.kind, [], 0, column=printable(each.column)) for name, each in choices.items()
        },
        columns=columns,
        description="tar shards",
        backend="tars-in-place",
        shared_files=True,
        settings={"suffixes": list(suffixes), "json_keys": {name: each.json_key for name, each in choices.items()}},
    )
    catalog.lists["shards"] = StringArray(path.removeprefix(f"{catalog.folder}/") for path in paths)
    return catalog.completed(
        {name: catalog.numbers(f"{name}/size") >= 0 for name in choices}, missing, indexing.warnings() + warnings
    )
