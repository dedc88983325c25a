import subprocess
import sys
from pathlib import Path

import pytest
import torch

from helpers import BOTH, QUICK, ROOT
from loaderbench import GenericDataset
from loaderbench.cli import main
from loaderbench.cli.options import OPTIONS
from loaderbench.cli.workload import read_workload
from loaderbench.harness.runner.sweep import expand
from loaderbench.reports.document import ReportTable
from loaderbench.reports.terminal import render


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--batch-size", 0), "--batch-size cannot be '0'. Expected int >= 1"),
        (("--max-seconds", "nan"), "--max-seconds cannot be"),
        (("--decoder", "fsat"), "Did you mean 'fast'"),
        (("--num-worker", 2), "Did you mean '--num-workers'"),
        (("--transform", "nowhere:f"), "Cannot import nowhere:f"),
        (("-a", "wav_s"), "The folders there: speech_tokens, wavs"),
        (("--config", "absent.yaml"), "Cannot read the workload"),
    ],
)
def test_bad_usage_is_status_two(run, data, flags, message):
    status, result, output = run(data, *BOTH, *flags)
    assert (status, result) == (2, None) and message in output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batch_szie: 8", "unknown key 'batch_szie'. Did you mean 'batch_size'?"),
        ("epochs: [1, 2]", "epochs in w.yaml cannot be"),
        ("seed: 1\nseed: 2", "line 2: 'seed' is given twice"),
        ("version: 2", "Upgrade"),
        ("- a", "must hold 'option: value'"),
        ("a: [", "w.yaml, line 1"),
        pytest.param("seed: " + "[" * 5000, "one item or a list of items", id="deep"),
        ("data: &a [x, y]\nannotations: [*a, *a]", "line 2: a value must be one item"),
        pytest.param("#" * 300_000, "over the limit of 256 KiB", id="large"),
        pytest.param(f"batch_size: {[*range(1, 41)]}\nnum_workers: {[*range(40)]}", "1,600 cases", id="sweep"),
        ("", "must hold 'option: value' lines"),
        ("batch_size:\N{NO-BREAK SPACE}x", "cannot be 'x'"),
    ],
)
def test_bad_workloads(run, data, text, message):
    Path("w.yaml").write_text(text)
    status, _, output = run(data, *BOTH, "--config", "w.yaml")
    assert status == 2 and message in output


def test_flags_override_a_workload(run, data):
    text = f"data: {data}\r\nannotations: wavs\r\nbatch-size: [2, 4]\r\nepochs: 9\r\nstep_time: 1e-3\r\nshuffle: no"
    Path("w.yaml").write_text(text, "utf-16")
    configs = [case["config"] for case in run("--config", "w.yaml", "--epochs", 1)[1]["cases"]]
    assert [(c["batch_size"], c["epochs"], c["step_time"], c["shuffle"]) for c in configs] == [
        (2, 1, 0.001, False),
        (4, 1, 0.001, False),
    ]


def test_the_example_workloads_make_cases():
    paths = list(ROOT.glob("configs/workloads/*.yaml"))
    assert paths and all(len(expand({"data": ["d"]} | read_workload(path))) > 1 for path in paths)


def test_every_option_is_documented():
    page = (ROOT / "docs/options.md").read_text()
    assert [option.flag for option in OPTIONS.values() if f"`{option.flag}" not in page] == []


def test_the_default_output_stays_out_of_the_dataset(data, monkeypatch, capsys):
    before = set(data.rglob("*"))
    monkeypatch.chdir(data)
    assert main([".", *QUICK]) == 0 and set(data.rglob("*")) == before
    assert Path(capsys.readouterr().err.split("Saved ")[1].strip()).is_file()


def test_help_starts_without_torch():
    command = [sys.executable, "-X", "importtime", "-m", "loaderbench", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--num-workers" in done.stdout and " torch\n" not in done.stderr


def test_a_number_may_start_with_its_point():
    assert OPTIONS["max_seconds"].check(".3", "--max-seconds") == 0.3


def test_help_fits_a_screen_and_help_all_has_every_option(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    texts = []
    for flag in ("--help", "--help-all"):
        with pytest.raises(SystemExit):
            main([flag])
        texts.append(capsys.readouterr().out)
    assert len(texts[0].splitlines()) <= 45 and "--help-all" in texts[0] and "--backend all" in texts[0]
    assert [option.flag for option in OPTIONS.values() if option.flag not in texts[1]] == []


def test_a_narrow_terminal_cuts_no_figure_and_obeys_no_name():
    text = render([ReportTable("T\x1b", ["case", "a\nb", "c"], [["\x1b[2J[b]", "1,234,567", "7,654,321"]])], width=24)
    assert max(map(len, text.splitlines())) <= 24 and "1,234,567" in text and "7,654,321" in text
    assert r"\x1b[2J[b]" in text and "\x1b" not in text


def test_synth_is_seeded_and_overwrites_nothing(tmp_path):
    formats = ["a:wav", "b:flac", "c:mp3", "d:npy", "e:pt", "f:txt"]
    for name, seed in (("one", "0"), ("one", "0"), ("two", "0"), ("other", "1")):
        assert main(["synth", name, "--samples", "3", "--seed", seed, "-a", *formats]) == 0
    one, two, other = ([p.read_bytes() for p in sorted(Path(name).glob("*/*"))] for name in ("one", "two", "other"))
    assert one == two != other
    for sample in GenericDataset("one", list("abcdef")):
        assert torch.equal(sample["a"], sample["b"]) and torch.equal(sample["d"], sample["e"])
        assert 16000 <= len(sample["a"]) == len(sample["c"]) <= 192000 and len(sample["d"]) == 8
    assert main(["synth", "one", "--samples", "3", "--seed", "5"]) == main(["synth", "new", "-a", "x:avi"]) == 2


def test_demo(run):
    status, result, _ = run("demo", "--samples", 16, "--epochs", 1)
    assert status == 0 and {case["status"] for case in result["cases"]} == {"ok"} and len(result["cases"]) > 1
