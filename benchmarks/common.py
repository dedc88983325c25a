"""What the benchmark scripts share: scratch corpora, running the command line, and keeping the figures."""

import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from loaderbench import load_result
from loaderbench.harness.measure.environment import cpu_model
from loaderbench.harness.synth import Recipe, synthesize
from loaderbench.results.schema import CaseResult, Result, Summary

ROOT = Path(__file__).parent.parent
SCRATCH = ROOT / "datasets"
BOTH = ("-a", "wavs", "speech_tokens")


class Figure(NamedTuple):
    what: str
    target: str
    measured: str
    met: bool


Check = Callable[[], Iterator[Figure]]


def corpus(name: str, **recipe: Any) -> Path:
    synthesize(SCRATCH / name, Recipe(**recipe))
    return SCRATCH / name


def tiny_corpus(samples: int) -> Path:
    return corpus(f"tiny-{samples}", samples=samples, min_seconds=0.02, max_seconds=0.04)


def loaderbench(*arguments: object, **options: Any) -> Result:
    """Run the command line as a user would."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "loaderbench", *map(str, arguments), "-o", f"{folder}/result.json"]
        environment = {**os.environ, "PYTHONPATH": f"{ROOT}/bench:{ROOT}/benchmarks", **options.pop("env", {})}
        done = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
        if done.returncode:
            raise RuntimeError(done.stdout + done.stderr)
        return load_result(f"{folder}/result.json")


def summary(case: CaseResult) -> Summary:
    if case.summary is None:
        raise RuntimeError(case.error)
    return case.summary


def hardware() -> str:
    return (
        f"{cpu_model()}, {os.cpu_count()} cores, {platform.system()}, "
        f"Python {platform.python_version()}, torch {metadata.version('torch')}"
    )


def earlier(path: Path, name: str) -> dict[str, Any]:
    """What an earlier run kept in ``path``, unless that was on other hardware: a table names only one."""
    saved = json.loads(path.read_text()) if path.exists() else {}
    return dict(saved[name]) if saved.get("hardware") == hardware() else {}


def publish(section: str, text: str) -> None:
    """Replace the text between a section's markers on the page of figures."""
    page = ROOT / "docs/figures.md"
    before, opening, rest = page.read_text().partition(f"<!-- {section} -->\n")
    _, closing, after = rest.partition("<!-- end -->")
    page.write_text(f"{before}{opening}{text}\n{closing}{after}")


def markdown(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def run_checks(section: str, checks: list[Check]) -> int:
    """Run the checks named on the command line, or all, and publish each one's newest figures."""
    path = ROOT / f"results/{section}.json"
    kept = earlier(path, "checks")
    for check in checks:
        if check.__name__ in (sys.argv[1:] or [check.__name__]):
            kept[check.__name__] = []
            for figure in check():
                print(f"{'met' if figure.met else 'MISSED':7}{figure.what}: {figure.measured}", flush=True)
                kept[check.__name__].append(figure._replace(met=bool(figure.met))._asdict())
    kept = {check.__name__: kept[check.__name__] for check in checks if check.__name__ in kept}
    path.write_text(json.dumps({"version": 1, "hardware": hardware(), "checks": kept}, indent=1) + "\n")
    figures = [Figure(**figure) for group in kept.values() for figure in group]
    rows = [[f.what, f.target, f.measured + ("" if f.met else " (**missed**)")] for f in figures]
    publish(section, markdown([["what", "target", "measured"], *rows]) + f"\n\nOn {hardware()}.")
    return int(not all(figure.met for figure in figures))
