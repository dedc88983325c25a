"""What indexing found for each annotation, and what the user should hear about it."""

from dataclasses import dataclass, field, replace

import numpy as np

from loaderbench.columns import Array, StringArray
from loaderbench.errors import printable, some

EXAMPLES = 5  # kept of each kind of trouble


@dataclass(frozen=True)
class AnnotationSummary:
    """What indexing found of one annotation. Names in it are escaped for printing."""

    kind: str  # the kind of the annotation's codec
    folders: list[str]
    files: int
    skipped: dict[str, int] = field(default_factory=dict)  # other files, by suffix
    broken_links: int = 0
    broken_link_examples: list[str] = field(default_factory=list)
    lacking: int = 0  # samples that other annotations have and this one has not
    lacking_examples: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # such as of a suffix that may have been meant to load
    column: str = ""  # the column of a corpus that the annotation is taken from


def counted(
    annotations: dict[str, AnnotationSummary], present: dict[str, Array], keys: StringArray, missing: str
) -> tuple[dict[str, AnnotationSummary], Array]:
    """The summaries with their counts, and a mask of the samples to keep. ``present`` tells which have each field."""
    has_any, summaries = np.logical_or.reduce(list(present.values())), {}
    for name, has in present.items():
        lacking = np.flatnonzero(has_any & ~has)
        examples = [printable(keys[row]) for row in lacking[:EXAMPLES].tolist()]
        summaries[name] = replace(
            annotations[name], files=int(has.sum()), lacking=len(lacking), lacking_examples=examples
        )
    return summaries, np.logical_and.reduce(list(present.values())) if missing == "drop" else has_any


def gaps(annotations: dict[str, AnnotationSummary]) -> list[str]:
    return [
        f"{each.lacking:,} without {printable(name)} ({some(each.lacking_examples, total=each.lacking)})"
        for name, each in annotations.items()
        if each.lacking
    ]


def concerns(annotations: dict[str, AnnotationSummary], missing: str) -> list[str]:
    fate = "dropped" if missing == "drop" else "kept with an empty field"
    return list(
        dict.fromkeys(
            [f"Samples {fate}: {gap}." for gap in gaps(annotations)]
            + [
                f"Links not followed: {some(each.broken_link_examples, total=each.broken_links)}."
                for each in annotations.values()
                if each.broken_links
            ]
            + [warning for each in annotations.values() for warning in each.warnings]
        )
    )
