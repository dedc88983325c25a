"""Manifests whose columns a comma, a semicolon, a tab, a bar or white space separates."""

import csv
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaderbench.catalog.corpus.names import ROLE_OF, asked_for, is_wanted, normal
from loaderbench.catalog.corpus.table import MOST_LINE_BYTES, TEXT, TOO_LONG, Indexing, Table, as_numpy, as_one_string
from loaderbench.codecs.registry import codec_for
from loaderbench.columns import Array
from loaderbench.errors import DataError, printable

_SEPARATORS = "\t|;,"
_LABEL = re.compile(r"[A-Za-z0-9_-]{1,20}")
_LINES_SEARCHED = 10  # for the header, below any title


class Rows(NamedTuple):
    values: Any  # a line each, or a list of fields each
    lines: Array

    def where(self, wanted: Array) -> "Rows":
        return self if wanted.all() else Rows(self.values.filter(wanted), self.lines[wanted])

    def after(self, line: int) -> "Rows":
        return self.where(self.lines > line)


def _all_lines(content: bytes, path: str, indexing: Indexing) -> Rows:
    values = pc.split_pattern(as_one_string(content), "\n").flatten()
    rows, too_long = Rows(values, np.arange(1, len(values) + 1)), as_numpy(pc.binary_length(values)) > MOST_LINE_BYTES
    for line in rows.lines[too_long].tolist():
        indexing.broken(path, line, TOO_LONG)
    return rows.where(~too_long)


def _not_blank(rows: Rows) -> Rows:
    """A spreadsheet saves an empty row as its separators alone."""
    return rows.where(as_numpy(pc.match_substring_regex(rows.values, r"[^\s,;|\x1a]")))


def _columns(
    rows: Rows, names: Sequence[str], path: str, indexing: Indexing, least: int | None = None
) -> dict[str, Any]:
    """Cut lists of fields into the columns that are wanted, and their lines under the name ""."""
    counts = as_numpy(pc.list_value_length(rows.values))
    bad = counts < (least or len(names))
    for row in np.flatnonzero(counts > len(names)).tolist():  # a spreadsheet may add empty ones
        bad[row] = any(field.strip() for field in rows.values[row].as_py()[len(names) :])
    for row in np.flatnonzero(bad).tolist():
        indexing.broken(path, int(rows.lines[row]), f"it has {counts[row]} fields in place of {len(names)}")
    rows, counts = rows.where(~bad), counts[~bad]
    fields, starts = rows.values.flatten(), np.cumsum(counts) - counts
    columns = {
        name: fields.take(pa.array(starts + at, mask=counts <= at))
        for at, name in enumerate(names)
        if name and (least or is_wanted(name, indexing.annotations))
    }
    return columns | {"": rows.lines}


def _table(path: str, columns: dict[str, Any], names: Sequence[str], layout: str) -> Table:
    lines = columns.pop("")
    return Table(
        path, columns, lines, [name for name in names if name and name not in columns], layout, empty_start=np.inf
    )


def spaced(path: str, names: Sequence[str], indexing: Indexing, least: int | None = None) -> Table:
    """Fields between white space, as Kaldi has them. The last takes the rest of the line."""
    rows = _all_lines(indexing.read(path), path, indexing)
    rows = _not_blank(rows._replace(values=pc.utf8_trim_whitespace(rows.values)))
    fields = rows._replace(values=pc.utf8_split_whitespace(rows.values, max_splits=len(names) - 1))
    return _table(path, _columns(fields, names, path, indexing, least or len(names)), names, "")


def _is_quoted(rows: Rows, header: str, separator: str) -> bool:
    """Whether quotes enclose fields. Between tabs and bars they are usually text: Common Voice's are not even paired.

    They enclose there only if they all can, and some field shows it by a doubled quote or a separator inside.
    """
    if separator == "\t" and "client_id" in header:
        return False
    with_quotes = rows.values.filter(pc.match_substring(rows.values, '"'))
    if not len(with_quotes) or separator in ",;" or '"' in header:
        return bool(len(with_quotes))
    between = re.escape(separator).replace("\\\t", r"\t")
    field = rf'(?:"(?:[^"]|"")*"|[^"{between}]*)'
    telling = rf'(?:^|{between})"[^"]*(?:""(?:[^"]|"")*|{between}[^"]*)"(?:$|{between})'
    well_formed = pc.all(pc.match_substring_regex(with_quotes, rf"^{field}(?:{between}{field})*$")).as_py()
    return bool(well_formed and pc.any(pc.match_substring_regex(with_quotes, telling)).as_py())


def _unquoted(rows: Rows, separator: str, path: str, indexing: Indexing) -> Rows:
    """Split quoted rows with the csv module, since Arrow's reader lets an unpaired quote swallow the next lines."""
    texts, records, lines, at = rows.values.to_pylist(), [], [], 0
    while at < len(texts):
        first = at
        following = (texts[number] + "\n" for number in range(first, len(texts)))
        reader = csv.reader(following, delimiter=separator, strict=True, skipinitialspace=True)
        try:
            for record in reader:
                if any(field.strip(" \t\x1a") for field in record):
                    records.append(record)
                    lines.append(rows.lines[at])
                at = first + reader.line_num
        except csv.Error as error:
            indexing.broken(path, int(rows.lines[at]), f"its quotes do not pair up as CSV has them ({error})")
            at += 1
    return Rows(pa.array(records, pa.large_list(TEXT)), np.array(lines, np.int64))


def _names_in(line: str, separator: str) -> list[str]:
    return [name.strip().strip('"') for name in line.split(separator)]


def _header(head: list[str], indexing: Indexing) -> tuple[int, str] | None:
    """The line that has most of the names that we know, and its separator."""
    needed = {name for name, role in ROLE_OF.items() if role == "audio"} | asked_for(indexing.annotations)
    known = needed | {name for name, role in ROLE_OF.items() if role == "text"}

    def score(candidate: tuple[int, str]) -> tuple[int, int]:
        names = _names_in(head[candidate[0]], candidate[1])
        if any(map(codec_for, names)) or needed.isdisjoint(
            map(normal, names)
        ):  # a row, whose transcript may happen to be "text"
            return 0, 0
        return len(known & set(map(normal, names))), len(names)

    best = max(((at, separator) for at in range(len(head)) for separator in _SEPARATORS), key=score)
    follows_rows = any(
        best[1] in line and line.count(best[1]) == head[best[0]].count(best[1]) for line in head[: best[0]]
    )
    return best if score(best)[0] > (1 if follows_rows else 0) else None


def _text_column(head: list[list[str]]) -> int:
    """The column of the text: the last, as in LJSpeech, but for columns of speakers or languages, as in VITS."""
    columns = list(zip(*head, strict=False))
    wordy = [at for at in range(1, len(columns)) if not all(_LABEL.fullmatch(cell.strip()) for cell in columns[at])]
    return wordy[-1] if wordy else len(head[0]) - 1


def _without_header(rows: Rows, head: list[str], path: str, indexing: Indexing) -> Table:
    def split(rows: Rows, separator: str, names: list[str], layout: str) -> Table:
        fields = rows._replace(values=pc.split_pattern(rows.values, separator))
        return _table(path, _columns(fields, names, path, indexing, least=len(names)), names, layout)

    if len(head) > 1 and "\t" not in head[0] and re.fullmatch(r"[^\t]+\t\d+\s*", head[1]):
        table = split(rows.after(rows.lines[0]), "\t", ["audio", "frames"], "fairseq manifest")
        root, none = pa.scalar(head[0].strip().rstrip("/") + "/", TEXT), pa.scalar("", TEXT)
        paths = table.columns["audio"]
        table.columns["audio"] = pc.if_else(
            pc.starts_with(paths, "/"), paths, pc.binary_join_element_wise(root, paths, none)
        )
        return table
    for separator in "|\t":
        first = head[0].split(separator)
        if len(first) > 1 and (separator == "|" or codec_for(first[0].strip())):
            names = ["audio", *(f"column_{number}" for number in range(2, len(first) + 1))]
            text = _text_column([line.split(separator) for line in head])
            names[text] = "text"
            return split(rows, separator, names, f"table without a header, text in column {text + 1}")
    if codec_for(head[0].strip()):
        return Table(path, {"audio": rows.values}, rows.lines, layout="list of files")
    separator = max(_SEPARATORS, key=head[0].count)
    return _table(path, {"": rows.lines}, _names_in(head[0][:1000], separator), "")  # which picks nothing, and says so


def read(content: bytes, path: str, indexing: Indexing) -> Table:
    everything = _all_lines(content, path, indexing)
    rows = _not_blank(everything)
    if not len(rows.lines):
        raise DataError(f"{printable(path)} is empty. Give a manifest with a line for each sample.")
    head = rows.values[:_LINES_SEARCHED].to_pylist()
    if (found := _header(head, indexing)) is None:
        return _without_header(rows, head, path, indexing)
    at, separator = found
    names, start = _names_in(head[at], separator), rows.lines[at]
    while not names[-1]:
        names.pop()
    wanted = [normal(name) for name in names if is_wanted(name, indexing.annotations)]
    if twice := next((name for name in wanted if wanted.count(name) > 1), None):
        raise DataError(printable(f"{path}, line {start}: two columns are called '{twice}'. Rename one."))
    if _is_quoted(rows, head[at], separator):
        fields = _unquoted(everything.after(start), separator, path, indexing)
    else:
        fields = rows.after(start)._replace(values=pc.split_pattern(rows.after(start).values, separator))
    repeated = rows.lines[as_numpy(pc.equal(rows.values, rows.values[at]))]  # as where two files were joined
    fields = fields.where(~np.isin(fields.lines, repeated))
    return _table(
        path, _columns(fields, names, path, indexing), names, "TSV manifest" if separator == "\t" else "CSV manifest"
    )
