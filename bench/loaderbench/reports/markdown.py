"""A document as Markdown."""

import re

from loaderbench.errors import printable
from loaderbench.reports.document import Block, Code, Heading, Notes, ReportTable, Verdict


def _text(text: str) -> str:
    escaped = re.sub(r"[\\`*\[\]|~$#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", r"\\\g<0>", printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _table(table: ReportTable) -> str:
    lines = [[_text(header.replace("\n", " ")) for header in table.headers]]
    lines.append(["---", *["---:"] * (len(table.headers) - 1)])
    lines += [list(map(_text, row)) for row in table.rows]
    return f"### {_text(table.title)}\n\n" + "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _block(block: Block) -> str:
    if isinstance(block, ReportTable):
        return _table(block)
    if isinstance(block, Notes):
        return "\n".join(f"- {_text(line)}" for line in block.lines)
    if isinstance(block, Heading):
        return f"## {_text(block.text)}"
    if isinstance(block, Code):
        return "\n".join(f"    {printable(line)}" for line in block.lines)
    if isinstance(block, Verdict):
        return "\n\n".join(map(_block, block.parts))
    return _text(block) if isinstance(block, str) else ""


def render(blocks: list[Block]) -> str:
    return "\n\n".join(filter(None, map(_block, blocks))) + "\n"
