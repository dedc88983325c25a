"""No advice from noise, and the table by which a format is chosen."""

import re
from pathlib import Path

import numpy as np
import pytest

from helpers import BOTH, QUICK, corpus, pasted
from loaderbench import GenericDataset, load_result
from loaderbench.harness.studies.tune import _pick, _rivals
from loaderbench.reports import terminal
from loaderbench.reports.report import document
from loaderbench.reports.tables import rows_of
from loaderbench.reports.verdict import verdicts
from loaderbench.results.summary import summarize


def set_rates(case, rates):
    for epoch, rate in zip(case.timed, rates, strict=True):
        epoch.ranks[0].seconds, epoch.ranks[0].cut = epoch.samples / rate, False
    case.summary = summarize(case)


@pytest.fixture
def two_rows(run, data):
    run(data, *QUICK, "--num-workers", 1, 2, "--epochs", 5, "--batch-size", 1)
    return load_result("result.json")


@pytest.mark.parametrize("spread", [0.03, 0.3, 1])
def test_equal_cases_rarely_get_a_winner(two_rows, spread):
    random, winners = np.random.default_rng(0), 0
    for _ in range(300):
        for case in two_rows.cases:
            set_rates(case, 100 * random.lognormal(0, spread, 5))
        winners += " wins" in verdicts(rows_of(two_rows))[0]
    assert winners <= 300 / 40


def test_a_wide_interval_is_no_basis_for_advice_unless_the_lead_dwarfs_it(two_rows):
    noise = np.array([40, 100, 250, 60, 170])
    set_rates(two_rows.cases[0], noise)
    set_rates(two_rows.cases[1], 1.5 * noise)
    text = terminal.render(document(two_rows), width=1000)
    assert "It cannot tell workers=2 from workers=1" in text and " wins" not in text and "loaderbench tune" not in text
    set_rates(two_rows.cases[1], 10 * noise)
    assert verdicts(rows_of(two_rows))[0].startswith("workers=2 wins: 10.0x")


def test_tune_picks_more_workers_only_if_they_are_surely_faster(two_rows):
    few, many = two_rows.cases
    set_rates(few, [100, 104, 96, 102, 98])
    set_rates(many, [130, 90, 140, 95, 120])
    assert _pick([few, many], 0.9, searched=0) is few and _rivals(few, [few, many], 0.9) == [many]
    set_rates(many, [130, 131, 128, 135, 127])
    assert _pick([few, many], 0.9, searched=0) is many and _rivals(many, [few, many], 0.9) == []


def test_tune_drops_fewer_workers_that_trail_in_the_search_and_again(two_rows):
    few, many = two_rows.cases
    set_rates(few, [100, 104, 96, 102, 98])
    set_rates(many, [130, 90, 140, 95, 120])
    assert _pick([few, many], 0.9, searched=1) is many
    set_rates(many, [110, 90, 112, 95, 108])
    assert _pick([few, many], 0.9, searched=1) is few


def test_tune_says_when_it_cannot_tell_and_never_prints_the_zero_workers_that_it_warns_of(run, data):
    flags = ("--batch-size", 1, "--epochs", 3, "--max-workers", 1, "--transform", "transforms:slow_in_workers")
    _, result, output = run("tune", data, *BOTH, *flags, "--budget", 20)
    assert "Zero workers wins only because" in output and "num_workers=0" not in output
    assert result["recommendation"]["num_workers"] == 1
    saved = load_result("result.json")
    case = saved.cases[saved.recommendation.case]
    set_rates(case, np.geomspace(1, 1e6, len(case.timed)))
    text = terminal.render(document(saved), width=1000)
    assert "It cannot tell which setting is best" in text and "Use 1 worker" not in text


def test_noisy_rows_get_more_epochs_unless_their_number_was_given(run, data):
    flags = (
        data,
        *BOTH,
        "--decoder",
        "fast",
        "--num-workers",
        0,
        "--transform",
        "transforms:slow_in_every_other_epoch",
    )
    assert len(run(*flags)[1]["cases"][0]["epochs"]) > 6
    assert len(run(*flags, "--epochs", 5)[1]["cases"][0]["epochs"]) == 6


def test_each_backend_gets_its_best_engine_and_workers_and_the_table_says_what_speed_hides(run, tmp_path):
    root = corpus(tmp_path / "d", 96)
    flags = (root, *BOTH, "--backend", "files", "memmap", "pt-shards", "--shard-bytes", 50000, "--epochs", 2)
    _, result, output = run(*flags)
    for case in result["cases"]:
        config, probes = case["config"], case["engine_probes"]
        assert set(probes) == {"torch", "direct"} and probes[config["engine"]] == max(probes.values())
        assert case["worker_probes"][str(config["num_workers"])] >= 0.97 * probes[config["engine"]]
        assert re.search(rf"^{config['backend']} +{config['engine']} +{config['num_workers']} ", output, re.M)
    files, memmap, shards = result["cases"]
    assert [case["summary"]["requests_a_sample"] for case in (files, memmap)] == [2, 2]
    assert shards["storage"]["requests_a_sample"] == shards["storage"]["shards"] / 96
    assert shards["mixing"]["in_a_batch"] >= 4 and shards["mixing"]["in_a_true_shuffle"] > 5
    assert re.search(r"^pt-shards .* kB .* \d\.\d / \d\.\d shards", output, re.M) and "a sample" in output


@pytest.mark.parametrize(
    ("named", "kept"), [(("--num-workers", 1), {"num_workers": 1}), (("--engine", "torch"), {"engine": "torch"})]
)
def test_settings_that_are_named_are_kept(run, data, named, kept):
    for case in run(data, *QUICK, "--backend", "files", "memmap", *named)[1]["cases"]:
        assert case["config"].items() >= kept.items()
        assert (bool(case["engine_probes"]), bool(case["worker_probes"])) == ("engine" not in kept, "engine" in kept)


def test_speakers_folders_show_a_missing_shuffle(run, data):
    for path in list(data.glob("*/*")):
        (path.parent / f"s{int(path.stem) // 8}").mkdir(exist_ok=True)
        path.rename(path.parent / f"s{int(path.stem) // 8}" / path.name)
    mixing = run(data, *QUICK, "--no-shuffle")[1]["cases"][0]["mixing"]
    assert mixing == {"unit": "folders", "in_a_batch": 1, "in_a_true_shuffle": pytest.approx(2.8, abs=0.2)}


def test_a_torch_row_asks_the_dataset_for_each_sample(run, data, monkeypatch):
    asked, getitem = [], GenericDataset.__getitem__
    monkeypatch.setattr(GenericDataset, "__getitem__", lambda self, row: asked.append(row) or getitem(self, row))
    run(data, *QUICK, "--num-workers", 0, "--no-shuffle")
    assert asked[-63:] == [*range(21)] * 3


def test_a_script_is_not_printed_for_zero_workers_that_won_for_want_of_a_step(run, data):
    flags = ("--engine", "direct", "--num-workers", 0, 1, "--transform", "transforms:slow_in_workers", "--epochs", 4)
    output = run(data, *QUICK, *flags, "--batch-size", 1)[2]
    assert "Zero workers wins only because" in output and not pasted(output) and not Path("NEW_FOLDER").exists()
