"""A document as one HTML page that needs no other file, script or network."""

import html

from loaderbench.errors import printable
from loaderbench.reports.document import BarChart, Block, Code, Heading, LineChart, Notes, ReportTable, Verdict
from loaderbench.reports.plots import svg

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>loaderbench report</title>
<link rel="icon" href="data:,">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2430; background: #fff; max-width: 64rem;
       margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin-top: 2.5rem; border-bottom: 2px solid #1d2430 }
h3, figcaption { font-size: 1rem; font-weight: 600; margin: 1.5rem 0 .4rem }
.verdict { background: #eef4fb; border-left: 4px solid #6c9bd2; padding: .1rem 1rem; margin: 1rem 0 }
ul { color: #4a5363; padding-left: 1.2rem }
pre { background: #f4f5f7; padding: .8rem }
pre, .scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap; font-size: 14px }
th, td { padding: .2rem .6rem; text-align: right; vertical-align: bottom }
th { border-bottom: 1px solid #1d2430 }
th:first-child, td:first-child { text-align: left }
tbody tr:nth-child(even) { background: #f4f5f7 }
figure { margin: 0 }
figure.small { display: inline-block; width: min(31rem, 100%); vertical-align: top }
svg { width: 100%; height: auto }
</style>
<h1>loaderbench report</h1>
"""


def _tag(name: str, text: str, separator: str | None = None) -> str:
    lines = text.split("\n") if separator else [text]
    return f"<{name}>{(separator or '').join(html.escape(printable(line)) for line in lines)}</{name}>"


def _table(table: ReportTable) -> str:
    head = "".join(_tag("th", header, " <br>") for header in table.headers)
    body = "".join(f"<tr>{''.join(_tag('td', cell) for cell in row)}</tr>\n" for row in table.rows)
    grid = f"<table><thead><tr>{head}</tr></thead>\n<tbody>{body}</tbody></table>"
    return f'{_tag("h3", table.title)}<div class="scroll">{grid}</div>'


def _block(block: Block) -> str:
    if isinstance(block, ReportTable):
        return _table(block)
    if isinstance(block, Notes):
        return f"<ul>{''.join(_tag('li', line) for line in block.lines)}</ul>"
    if isinstance(block, Heading):
        return _tag("h2", block.text)
    if isinstance(block, Code):
        return _tag("pre", "\n".join(map(printable, block.lines)), "\n")
    if isinstance(block, Verdict):
        return f'<section class="verdict">{"".join(map(_block, block.parts))}</section>'
    if isinstance(block, BarChart | LineChart):
        size = "small" if isinstance(block, LineChart) and block.small else "large"
        return f'<figure class="{size}">{_tag("figcaption", block.title)}{svg(block)}</figure>'
    return _tag("p", block)


def render(blocks: list[Block]) -> str:
    return _HEAD + "\n".join(map(_block, blocks)) + "\n</html>\n"
