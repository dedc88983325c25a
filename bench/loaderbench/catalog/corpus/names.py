"""The names that corpora give their columns, and which columns ``-a`` picks."""

import re
from collections.abc import Collection, Iterable

from loaderbench.catalog.annotations import Annotation
from loaderbench.errors import DataError, printable, some, suggestion

# Where a corpus has several of one role, the first here is taken.
ROLES = {
    "audio": "audio_filepath audio wav audio_path wav_path wav_filename audio_file file_name filename file_path "
    "filepath path file",
    "text": "text txt sentence transcript transcription normalized_text text_normalized tgt_text wrd",
    "id": "id key utt_id utterance_id segment_id utt",
    "start": "offset start start_time begin begin_time",
    "duration": "duration dur",
    "end": "end end_time stop",
}
ROLE_OF = {name: role for role, names in ROLES.items() for name in names.split()}
TIMES = ("start", "duration", "end")
_COLUMNS_SHOWN = 20


class NoColumn(DataError):
    """The corpus can be read, but not with these annotations."""


def normal(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def with_role(role: str, columns: Iterable[str]) -> str | None:
    by_name = {normal(column): column for column in columns}
    return next((by_name[name] for name in ROLES[role].split() if name in by_name), None)


def asked_for(annotations: list[Annotation]) -> set[str]:
    return {normal(each.pattern or each.name) for each in annotations}


def is_wanted(column: str, annotations: list[Annotation]) -> bool:
    """Whether a column may be needed. The other columns are not kept in memory."""
    return normal(column) in ROLE_OF or normal(column) in asked_for(annotations)


def _column_for(wanted: str, columns: Collection[str]) -> str | None:
    if wanted in columns:
        return wanted
    alike = next((column for column in columns if normal(column) == normal(wanted)), None)
    return alike or (with_role(wanted, columns) if wanted in ROLES else None)


def pick(columns: Collection[str], annotations: list[Annotation], path: str) -> dict[str, str]:
    """The column of each annotation. With none, they are ``audio`` and, if there is any, ``text``."""
    listed = f"Its columns are {some(list(columns), _COLUMNS_SHOWN)}."
    if not annotations:
        picked = {role: column for role in ("audio", "text") if (column := with_role(role, columns))}
        if "audio" not in picked:
            raise NoColumn(
                f"{printable(path)} has no column that is known to hold audio. {listed} "
                "Pick them, as in -a audio=COLUMN text=COLUMN."
            )
        return picked
    picked = {}
    for name, pattern, _ in annotations:
        if (column := _column_for(pattern or name, columns)) is None:
            usual = " Or leave out -a, to get its audio and text." if with_role("audio", columns) else ""
            raise NoColumn(
                printable(f"{path} has no column '{pattern or name}'.{suggestion(pattern or name, columns)} ")
                + f"{listed} Pick them with -a NAME=COLUMN.{usual}"
            )
        picked[name] = column
    return picked
