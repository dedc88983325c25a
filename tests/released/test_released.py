"""What a release stored still opens whole, and what it offered still works."""

import dataclasses
import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
import soundfile
import torch

import loaderbench
from helpers import assert_equal
from loaderbench import DirectLoader, GenericDataset, autocollate, load_result, peers
from loaderbench.catalog.index_file import read_index
from loaderbench.cli import main
from loaderbench.codecs.options import Options
from loaderbench.loading.opening import layout_named
from loaderbench.loading.pipeline import Pipeline
from released import freeze

RELEASE = Path(__file__).parent / "0.1.0"
INTERFACE = json.loads((RELEASE / "interface.json").read_text())
NEVER_DOCUMENTED = ("GenericDataset.load", "GenericDataset.reader")  # their arguments are internal types
pytestmark = pytest.mark.filterwarnings("ignore:Samples kept", "ignore:Mixed")


def expected_samples():
    """The corpus, as the formats' own libraries read it."""
    samples = []
    for key in freeze.KEYS:
        (sound,), text = (RELEASE / "corpus/wavs").glob(f"{key}.*"), RELEASE / f"corpus/text/{key}.txt"
        samples.append(
            {
                "key": key.replace("e\u0301", "é"),
                "wavs": torch.from_numpy(soundfile.read(sound, dtype="float32", always_2d=True)[0].T),
                "codes": torch.from_numpy(np.load(RELEASE / f"corpus/codes/{key}.npy").astype("i4")),
                "extra": torch.load(RELEASE / f"corpus/extra/{key}.pt"),
                "text": text.read_text().strip() if text.exists() else "",
            }
        )
    return sorted(samples, key=lambda sample: sample["key"])


@pytest.mark.parametrize("backend", freeze.STORES)
def test_a_store_gives_every_sample(backend):
    dataset = GenericDataset(RELEASE / "stores" / backend, missing="keep", channels="keep")
    assert_equal(list(dataset), expected_samples())
    assert_equal(list(DirectLoader(dataset, 6, num_workers=0)), [autocollate(expected_samples())])


def test_an_index_gives_every_file():
    catalog, request = read_index(RELEASE / "corpus.index", layout_named)
    files = [f"/data/{path.relative_to(RELEASE)}" for path in (RELEASE / "corpus").rglob("*") if path.is_file()]
    assert catalog.keys.tolist() == [sample["key"] for sample in expected_samples()]
    assert sorted(catalog.files(np.arange(6))) == sorted(files) and catalog.annotations["text"].lacking == 1
    assert request[:3] == ("/data/corpus", [(name, None, None) for name in freeze.ANNOTATIONS], "keep")
    assert catalog.folders == {name: [name] for name in freeze.ANNOTATIONS} and len(catalog.listed) == 12
    moved = dataclasses.replace(catalog, root=str(RELEASE / "corpus"))
    assert_equal(list(Pipeline(moved, Options(channels="keep")).each()), expected_samples())


def assert_holds(loaded, saved):
    """Everything that was saved is there. Fields may have been added."""
    if isinstance(saved, dict):
        for name in saved:
            assert_holds(loaded[name], saved[name])
    elif isinstance(saved, list):
        for ours, theirs in zip(loaded, saved, strict=True):
            assert_holds(ours, theirs)
    else:
        assert loaded == saved


@pytest.mark.parametrize(
    ("command", "phrases"),
    [
        ("run", ["pt-shards", "Mixed sample rates (8000 Hz, 16000 Hz)"]),
        ("demo", ["stock", "direct"]),
        ("tune", ["Search", "Confirmed by fresh runs", "ulimit -n"]),
        ("diagnose", ["preparing samples", "\nno loading", "the direct engine", "resample wavs", "Bottleneck: "]),
        ("memory", ["list of dicts"]),
    ],
)
def test_a_result_keeps_every_field_and_renders(command, phrases, capsys):
    path = str(RELEASE / f"results/{command}.json")
    assert_holds(json.loads(msgspec.json.encode(load_result(path))), json.loads(Path(path).read_text()))
    assert all(main(["report", path, path, "-o", f"out.{kind}"]) == 0 for kind in ("md", "csv", "html"))
    assert main(["report", path]) == 0
    text = capsys.readouterr().out
    assert [phrase for phrase in phrases if phrase not in text] == []


def test_a_tuned_workload_runs_with_its_settings(run):
    corpus = shutil.copytree(RELEASE / "corpus", "corpus")
    status, result, output = run(corpus, "--config", RELEASE / "tuned.yaml")
    (case,) = result["cases"]
    saved = {"annotations": freeze.ANNOTATIONS, "missing": "keep", "batch_size": 1, "epochs": 2, "num_workers": 0}
    assert status == 0 and case["config"].items() >= (saved | {"max_seconds": 0.05}).items(), output


def test_every_public_name_takes_the_same_arguments():
    assert set(INTERFACE["names"]) <= set(loaderbench.__all__)
    assert issubclass(loaderbench.DataError, ValueError)
    now = freeze.python_interface()
    for name, released in INTERFACE["python"].items():
        if name in NEVER_DOCUMENTED:
            continue
        positional = [each for each in released if each[1] != "KEYWORD_ONLY"]
        for old, new in zip(positional, now[name][: len(positional)], strict=True):
            was_required = old[2] == "'_empty'"  # such an argument may gain a default
            assert new == old or (was_required and new[:2] == old[:2]), name
        assert all(each in now[name] for each in released if each not in positional), name
        assert all(each[2] != "'_empty'" for each in now[name] if each not in released), f"{name} needs a new argument"


def test_every_command_takes_the_same_flags():
    now = freeze.command_line()
    for command, flags in INTERFACE["commands"].items():
        assert now[command].items() >= flags.items(), command


def test_every_peer_keeps_its_name():
    assert {"plain", "spdl", "lhotse", "huggingface", "webdataset", "nodes", "litdata"} <= set(dir(peers))
    assert callable(peers.plain)
