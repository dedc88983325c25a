"""Every command on corpora as they ship."""

import os
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest

import shipped
from helpers import BOTH, assert_equal, launch, pasted, two_ranks, wait_for, write
from loaderbench import GenericDataset
from loaderbench.cli import main
from loaderbench.loading.opening import open_catalog
from shipped import lay_out

QUICK = ("--epochs", "1", "--num-workers", "0", "--batch-size", "2")


@pytest.mark.parametrize(
    ("layout", "row", "named"),
    [
        ("kaldi", "files", "Kaldi folder of segments"),
        ("emilia", "tars-in-place", "tar shards"),
        ("hugging_face_parquet", "parquet-in-place", "Parquet shards"),
    ],
)
def test_run_measures_a_corpus_in_place_beside_its_repacked_copies(layout, row, named, tmp_path, run):
    root = lay_out(layout, tmp_path / "c")
    status, result, output = run(root, *QUICK, "--backend", "files", "webdataset", "--engine", "torch", "accelerate")
    assert status == 0 and named in output and row in output, output
    assert [case["epochs"][-1]["samples"] for case in result["cases"][:3]] == [6] * 3


def test_the_printed_script_keeps_the_columns_and_options(tmp_path, run):
    rows = [("f", "said"), *((f"/there/{i}.wav", "hello") for i in range(20))]
    write(tmp_path, {f"here/{i}.wav": shipped.wav(0) for i in range(20)} | {"m.csv": shipped.rows(",", rows)})
    options = ("--rebase", "/there=here", "--budget", "3", "--max-workers", "1")
    status, _, output = run("tune", "m.csv", "-a", "audio=f", "text=said", *options)
    assert status == 0 and pasted(output)[0]["dataset"][0]["text"] == "hello", output


@pytest.mark.slow
def test_two_ranks_share_uneven_tars(tmp_path):
    root = lay_out("emilia", tmp_path / "c")
    status, result, output = launch(*two_ranks(), "-m", "loaderbench", root, *QUICK, "--engine", "torch", "direct")
    assert status == 0, output
    assert [[rank["samples"] for rank in case["epochs"][-1]["ranks"]] for case in result["cases"]] == [[3, 3]] * 2


def inspect(capsys, *arguments):
    status = main(["inspect", *map(str, arguments)])
    return status, "".join(capsys.readouterr())


def test_inspect_shows_the_layout_the_samples_and_the_sound(tmp_path, capsys):
    status, output = inspect(capsys, lay_out("common_voice", tmp_path))
    shown = ("TSV manifest", "sentence", "Stop, he said", "float32 [4000]", "16000 Hz (100%)", "FLAC", "0.125 to 1")
    assert status == 0 and [each for each in shown if each not in output] == [], output


def test_inspect_check_lists_every_bad_file(tmp_path, capsys):
    root = write(lay_out("ljspeech", tmp_path), {"wavs/LJ-2.wav": b"<html>", "wavs/LJ-4.wav": shipped.wav(4)[:9000]})
    status, output = inspect(capsys, root, "--check")
    assert status == 1 and "LJ-2.wav" in output and "LJ-4.wav" in output and "above: 2 of 6" in output


def test_durations_are_read_from_headers_once_and_kept_in_the_index(tmp_path, capsys):
    root = lay_out("librispeech", tmp_path / "c")
    assert inspect(capsys, root, "--all", "--index", "index")[0] == 0
    np.testing.assert_array_equal(
        open_catalog(root, index="index").durations.array, [span[1] for span in shipped.SPANS]
    )


SLOW_DECODER = """
import glob, os, time
def numbers(content):
    while content == b"30" and os.path.exists("hold") and glob.glob("store/shard-*"):
        time.sleep(0.05)
    return content.decode() * 100
"""


@pytest.mark.slow
def test_ranks_share_a_conversion_and_a_rerun_keeps_its_finished_shards(tmp_path):
    write(
        tmp_path, {f"d/x/{i:02d}.n": b"%02d" % i for i in range(40)} | {"slow.py": SLOW_DECODER.encode(), "hold": b""}
    )
    arguments = ["convert", "d", "-a", "x", "--codec", ".n=slow.py:numbers", "--backend", "pt-shards", "--to", "store"]
    arguments += ["--shard-bytes", "1024", "--verify"]
    command = [*map(str, two_ranks()), "-m", "loaderbench", *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: len(list(Path("store").glob("shard-*"))) >= 4, process)
        finally:
            for each in psutil.Process(process.pid).children(recursive=True):
                each.kill()
            process.kill()
    assert not Path("store/metadata.json").exists()
    finished = {path: path.stat().st_ino for path in sorted(Path("store").glob("shard-*"))[:2]}
    os.remove("hold")
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0 and "40 samples" in done.stdout, done.stderr
    assert {path: path.stat().st_ino for path in finished} == finished
    assert list(GenericDataset("store")) == [{"key": f"{i:02d}", "x": f"{i:02d}" * 100} for i in range(40)]
    assert main(["verify", "store"]) == 0


@pytest.mark.parametrize("backend", ["pt-shards", "webdataset", "parquet"])
def test_a_store_that_is_written_in_parts_equals_its_source(backend, data, monkeypatch):
    monkeypatch.setattr("loaderbench.stores.parts._WORTHWHILE_BYTES", 0)
    (data / "wavs/0000000.wav").write_bytes(b"<html>")
    options = ["--backend", backend, "--to", "store", "--shard-bytes", "20000", "--on-error", "skip"]
    assert main(["convert", str(data), *BOTH, *options]) == 0 and main(["verify", "store"]) == 0
    assert len(list(Path("store").glob("shard-*-0.*"))) > 4
    source = GenericDataset(data, BOTH[1:])
    assert_equal(list(GenericDataset("store")), [source[row] for row in range(1, 21)])


def test_a_backend_without_shards_says_that_it_needs_one_process(data, monkeypatch, capsys):
    for name, value in (("WORLD_SIZE", "2"), ("RANK", "0"), ("LOCAL_RANK", "0")):
        monkeypatch.setenv(name, value)
    assert main(["convert", str(data), *BOTH, "--backend", "lmdb", "--to", "store"]) == 2
    assert "needs one process" in capsys.readouterr().err
