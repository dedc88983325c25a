"""--features in the commands, and the replacements that ``watch`` prints."""

import re
import shlex
import subprocess
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from helpers import LOADERBENCH, corpus, pasted, scripts_in
from loaderbench import GenericDataset
from loaderbench.cli import main
from loaderbench.reports.replacements import replacements

BRIEF = ("-a", "wavs", "--epochs", "2", "--num-workers", "0")


def test_run_names_the_stock_library_and_its_snippet_gives_the_features(run, data):
    flags = ("--features", "kaldi:n_mels=40,dither=.1", "--speeds", 0.9, 1.1, "--resampler", "torchaudio")
    status, result, output = run(data, *BRIEF, *flags)
    assert status == 0 and [case["status"] for case in result["cases"]] == ["ok"] * 3
    assert "stock: The features are computed by torchaudio's kaldi.fbank." in output
    _, _, output = run(data, *BRIEF, *flags, "--engine", "direct", "--step-time", 0.05)
    (names,) = pasted(output)
    assert names["batch"]["features"].shape[2] == 40 and names["dataset"]._pipeline.speeds == (0.9, 1.1)
    assert names["dataset"].options.resampler == "torchaudio"


def test_the_table_compares_computed_with_stored_in_speed_and_disk(run, data):
    status, result, output = run(data, *BRIEF, "--features", "whisper", "--stored", "audio", "features")
    computed, stored = result["cases"]
    assert status == 0 and "memmap features" in output and "on disk" in output
    assert "Stored as features" in output and "Stored decoded" not in output
    assert computed["storage"]["bytes"] < 21 * 80 * 3000 * 4 < stored["storage"]["bytes"]
    words = ["convert", str(data), *BRIEF[:2], "--features", "whisper", "--backend", "memmap", "--to", "store"]
    assert main(words) == 0
    status, result, _ = run(data, "store", *BRIEF, "--features", "whisper")
    assert status == 0 and [case["config"]["stored"] for case in result["cases"]] == ["audio", "features"]


def test_the_features_of_shipped_tars_can_be_stored(run, data, tmp_path):
    with tarfile.open(tmp_path / "shard.tar", "w") as shard:
        for path in sorted(data.glob("wavs/*")):
            shard.add(path, path.name)
    flags = ("--features", "kaldi", "--stored", "audio", "features")
    status, result, output = run(tmp_path / "shard.tar", *BRIEF[2:], *flags)
    assert status == 0 and "; features kaldi" in output
    assert [case["config"]["backend"] for case in result["cases"]] == ["tars-in-place", "memmap"]


def test_diagnose_times_the_features_and_tries_storing_them(run, data):
    status, result, output = run("diagnose", data, *BRIEF, "--features", "whisper", "--decoder", "stock")
    found = result["diagnosis"]
    assert status == 0 and found["bottleneck"] == "features" and "computing log-mel features" in output
    stored = next(result["cases"][each["case"]] for each in found["remedies"] if each["name"] == "storing the features")
    assert "features" in GenericDataset(stored["storage"]["path"])[0]


def test_the_printed_conversion_stores_the_features(run, data):
    flags = (
        "--features",
        "hifigan:f_max=None",
        "--resampler",
        "torchaudio",
        "--stored",
        "features",
        "--engine",
        "direct",
    )
    _, _, output = run(data, *BRIEF, *flags, "--step-time", 0.05)
    assert main(shlex.split(re.search("loaderbench convert.*", output)[0])[1:]) == 0
    (names,) = pasted(output)
    assert names["batch"]["features"].shape[1] == 80 and names["dataset"]._pipeline.features is None


@pytest.mark.slow
@pytest.mark.parametrize("command", [("tune",), ("capacity", "--gpus", 8, "--step-time", 0.1)])
def test_tune_and_capacity(run, tmp_path, command):
    data = corpus(tmp_path / "many", 1500, max_seconds=0.1)
    status, result, output = run(command[0], data, *BRIEF[:2], *command[1:], "--features", "kaldi", "--budget", 6)
    assert status == 0 and {case["config"]["features"] for case in result["cases"]} == {"kaldi"}, output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--features", "wisper"), "Did you mean"),
        (("--features", "whisper:mels=128"), "It has n_mels"),
        (("--features", "whisper:n_mels"), "Write each argument"),
        (("--features", "whisper:n_mels=-1"), "whole number"),
        (("--features", "whisper", "--sample-rate", 8000), "Leave that out"),
        (("--features", "kaldi", "--crop", 1, "--stored", "features"), "cannot give --crop the sound"),
        (("--stored", "features"), "needs --features"),
    ],
)
def test_wrong_flags_are_refused_before_any_row(run, data, flags, message):
    status, _, output = run(data, *BRIEF, *flags)
    assert status == 2 and message in output


# Both steps of a recipe get the same CPU time, since the ratio of their speeds differs between processors.
RECIPES = """
import sys, time
import librosa, lhotse, torch, torchaudio, transformers
whisper, fbank = transformers.WhisperFeatureExtractor(), lhotse.Fbank()
mel, down = torchaudio.transforms.MelSpectrogram(n_mels=40), torchaudio.transforms.Resample(3, 1)
kaldi, speed, clip = torchaudio.compliance.kaldi, torchaudio.functional.speed, torch.randn(200_000)

def mel_spectrogram(clip):
    return torch.stft(clip, 1024, 64, window=torch.ones(1024), return_complex=True)

def resampled():
    return librosa.resample(clip.numpy(), orig_sr=44100, target_sr=16000)

STEPS = {
    "whisper": (resampled, lambda: whisper(clip.numpy(), sampling_rate=16000)),
    "wenet": (lambda: speed(clip, 16000, 0.9), lambda: kaldi.fbank(clip[None])),
    "f5": (lambda: down(clip), lambda: mel(clip)),
    "others": (lambda: fbank.extract(clip, 16000), lambda: mel_spectrogram(clip)),
}

class Clips:
    def __len__(self):
        return 20

    def __getitem__(self, row):
        for step in STEPS[sys.argv[1]]:
            end = time.thread_time() + 0.05
            while time.thread_time() < end:
                step()
        return row

Clips()[0]
list(torch.utils.data.DataLoader(Clips()))
"""


ARGUMENTS = {"old_rate": 3, "new_rate": 2, "rate": 10, "speed": 0.9, "sample_rate": 16000, "n_mels": 40, "dither": 0}
ARGUMENTS |= {"n_fft": 400, "hop_length": 200, "win_length": 400, "f_min": 0, "f_max": 8000, "power": 2, "floor": 1e-5}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "calls"),
    [
        ("whisper", ["LogMel.whisper(", "new_rate)"]),
        ("wenet", ["dither, scale=1)", "round(rate * speed)"]),
        ("f5", ["LogMel.torchaudio(", 'new_rate, "torchaudio")']),
        ("others", ["scale=1, snip_edges=False", "LogMel.hifigan("]),
    ],
)
def test_watch_prints_the_replacements_and_they_run(recipe, calls, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    Path("train.py").write_text(RECIPES)
    done = subprocess.run([*LOADERBENCH, "watch", "train.py", recipe], capture_output=True, text=True)
    (code,) = scripts_in(done.stderr + done.stdout)
    assert all(call in code for call in calls) and len(code.strip().splitlines()) == 6, done.stderr
    assert code.count("# As ") == 2
    assert recipe != "f5" or "> torchaudio.transforms.MelSpectrogram.forward " in done.stderr
    names = ARGUMENTS | {"waveform": torch.zeros(9000)}
    exec(code, names)
    assert names["features"].ndim == 2


@pytest.mark.parametrize("call", ["MelSpectrogram.forward", "compliance.kaldi.fbank"])
def test_a_replacement_takes_no_default_that_is_not_the_librarys(call):
    torchaudio = pytest.importorskip("torchaudio")
    spot = SimpleNamespace(function="load", calls=[SimpleNamespace(function=f"torchaudio.{call}", share=1)])
    code = "\n".join(replacements(SimpleNamespace(hot_spots=[spot]))[1].lines)
    waveform = torch.rand(9000, generator=torch.Generator().manual_seed(0)) - 0.5
    with pytest.raises(NameError):
        exec(code, {"waveform": waveform})
    for scaled in (waveform, waveform * 32768):
        exec(code, names := ARGUMENTS | {"waveform": scaled})
        if "kaldi" in call:
            theirs = torchaudio.compliance.kaldi.fbank(scaled[None], num_mel_bins=40)
        else:
            theirs = torchaudio.transforms.MelSpectrogram(n_mels=40)(scaled).clamp(min=1e-5).log()
        torch.testing.assert_close(names["features"], theirs, atol=2e-3, rtol=0)
