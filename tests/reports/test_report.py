import csv
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from helpers import BOTH, corpus
from loaderbench import load_result
from loaderbench.cli import main
from loaderbench.reports.tables import rows_of
from loaderbench.reports.verdict import verdicts
from loaderbench.results.storage import save_result
from loaderbench.results.summary import summarize

HOSTILE = "=<img src=x onerror=alert(1)>|*b* $x^$ [a](b)"


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    roots = [str(corpus(folder / name, 40)) for name in ("plain", HOSTILE)]
    flags = ["--num-workers", "0", "1", "--batch-size", "2", "--epochs", "3", "-o", str(folder / "a.json")]
    assert main([*roots, *BOTH, *flags]) == 0
    return folder / "a.json"


def with_rates(measured, name, rates):
    """The measured result, with the epochs of each case at the given samples a second."""
    result = load_result(measured)
    del result.cases[len(rates) :]
    for case, values in zip(result.cases, rates, strict=True):
        for epoch, value in zip(case.timed, values, strict=True):
            epoch.ranks[0].seconds = epoch.samples / value
        case.summary = summarize(case)
    save_result(result, Path(name))
    return result


def report(capsys, *arguments):
    status = main(["report", *map(str, arguments)])
    printed = capsys.readouterr()
    return status, printed.out + printed.err


def test_the_verdict_names_a_winner_only_beyond_the_noise(measured):
    clear = with_rates(measured, "a.json", [[100, 110, 120], [200, 220, 240]])
    assert verdicts(rows_of(clear)) == ["workers=1 wins: 2.00x (2.00-2.00) as fast as workers=0."]
    noisy = with_rates(measured, "a.json", [[100, 112, 95], [110, 100, 105]])
    assert "no detectable difference" in verdicts(rows_of(noisy))[0]


def test_comparing_and_the_regression_gate(measured, capsys):
    with_rates(measured, "old.json", [[99, 100, 101]] * 2)
    with_rates(measured, "new.json", [[101, 99, 100], [49.5, 50, 50.5]])
    changed = json.loads(Path("new.json").read_text())
    changed["environment"]["versions"]["torch"] = "9.9"
    Path("new.json").write_text(json.dumps(changed))
    status, output = report(capsys, "old.json", "new.json")
    assert status == 0 and "no detectable difference" in output and "slower" in output
    assert [line.split()[0] for line in output.split("What differs")[1].splitlines()[3:5] if line] == ["torch"]
    status, output = report(capsys, "old.json", "new.json", "--fail-below", 0.9)
    assert status == 1 and "workers=1 in new.json is at 0.500x" in output
    assert report(capsys, "old.json", "new.json", "--fail-below", 0.4)[0] == 0
    with_rates(measured, "noisy.json", [[60, 90, 110]] * 2)
    gate = ("--fail-below", 0.9, "--significant")
    assert [report(capsys, "old.json", "noisy.json", *flags)[0] for flags in (gate[:2], gate)] == [1, 0]
    assert report(capsys, "old.json", "new.json", *gate)[0] == 1 and "got slower" in output
    with_rates(measured, "short.json", [[99, 100, 101]])
    assert report(capsys, "old.json", "short.json", "--fail-below", 0.4)[0] == 1
    assert report(capsys, "old.json", "--fail-below", 0.4)[0] == report(capsys, "old.json", "-o", "old.json")[0] == 2


def test_names_stay_text_in_csv_and_markdown(measured, capsys):
    lines = list(csv.DictReader(io.StringIO(report(capsys, measured, "--format", "csv")[1])))
    assert lines[2]["case"] == f"'{HOSTILE} workers=0"
    assert float(lines[0]["samples_per_s"]) == load_result(measured).cases[0].summary.samples_per_s
    page = MarkdownIt().enable("table").render(report(capsys, measured, "--format", "md")[1])
    assert "<td>=&lt;img src=x onerror=alert(1)&gt;|*b* $x^$ [a](b) workers=0</td>" in page


def test_report_starts_without_torch(measured):
    command = [sys.executable, "-X", "importtime", "-m", "loaderbench", "report", measured, "--format", "html"]
    assert " torch\n" not in subprocess.run(command, capture_output=True, text=True, check=True).stderr


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_page_in_a_browser(measured, capsys):
    from playwright.sync_api import sync_playwright

    assert report(capsys, measured, measured, "-o", "page.html")[0] == 0
    events, address = [], Path("page.html").absolute().as_uri()
    with sync_playwright() as driver, driver.chromium.launch(executable_path=shutil.which("chromium")) as browser:
        page = browser.new_page(viewport={"width": 420, "height": 800})
        for event in ("dialog", "pageerror", "console", "request"):
            page.on(event, lambda happened: events.append(getattr(happened, "url", happened)))
        page.goto(address)
        assert events == [address] and page.locator("img, script, a").count() == 0
        assert page.evaluate("document.querySelector('h2 + *').className") == "verdict"
        captions = page.locator("figcaption").all_inner_texts()
        assert captions[:3] == [
            "Throughput with 95% intervals",
            "Throughput against workers",
            "Batch waits: plain workers=0",
        ]
        assert all(plot.bounding_box()["height"] > 50 for plot in page.locator("figure svg").all())
        assert page.locator("td", has_text=HOSTILE).count() and page.locator("svg text", has_text="$x^$").count()
        assert page.evaluate("document.documentElement.scrollWidth") <= 420
