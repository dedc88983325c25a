"""Plain WAV files that go straight into the slot give what the usual way gives, and all others are left to that."""

import itertools
import os
import struct
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import assert_equal, audio, noise, npy, pt, riff_chunk, write
from loaderbench import DataError, DirectLoader, GenericDataset, autocollate
from loaderbench.loading.direct import lane, readahead, wav_batch
from loaderbench.loading.pipeline import Pipeline
from loaderbench.tally import Tally

pytestmark = pytest.mark.filterwarnings("ignore")
TAG = riff_chunk(b"LIST", b"INFOISFT\x0e\0\0\0Lavf60.16.100\0")  # as ffmpeg writes one


@pytest.fixture(autouse=True)
def no_read_waits(monkeypatch):
    monkeypatch.setattr(wav_batch, "waits", lambda: 0)


@pytest.fixture
def usual_rows(monkeypatch):
    """Those that the pipeline was asked for."""
    seen, load = [], Pipeline.load

    def recorded(self, reader, rows, *rest, **options):
        seen.extend(rows)
        return load(self, reader, rows, *rest, **options)

    monkeypatch.setattr(Pipeline, "load", recorded)
    return seen


def plain(frames, seed=0, before_data=b""):
    content = audio(noise(frames, seed=seed))
    return b"RIFF" + struct.pack("<I", len(content) + len(before_data) - 8) + content[8:36] + before_data + content[36:]


def clips(root, count=8, **replaced):
    files = {f"wavs/{row:02}.wav": replaced.get(f"row{row}", plain(50 + 37 * row, row)) for row in range(count)}
    return write(root, files)


def epoch(dataset, **options):
    """Its batches and what they took, or the error that ended it."""
    batches, total = [], Tally()
    try:
        with DirectLoader(dataset, 4, num_workers=0, **options) as loader:
            for batch, tally in loader.deliveries():
                batches.append(batch)
                total.add(tally)
    except DataError as error:
        return batches, str(error)
    total.read_seconds, total.audio_seconds, total.longest = 0, round(total.audio_seconds, 9), round(total.longest, 9)
    return batches, total


def assert_as_usual(dataset, **options):
    ours = epoch(dataset, **options)
    with mock.patch.object(wav_batch, "suits", return_value=False):
        assert_equal(ours, epoch(dataset, **options))


@pytest.mark.parametrize("before_data", [b"", TAG], ids=["bare", "tagged"])
@pytest.mark.parametrize("pad_value", [0, -1, {"codes": -1}, {"wavs": 0.5}])
def test_plain_files_and_their_annotations_never_meet_the_pipeline(tmp_path, usual_rows, before_data, pad_value):
    for row in range(10):
        files = {
            f"codes/{row}.npy": npy(np.arange(2 * row + 2).reshape(2, -1)),
            f"wavs/{row}.wav": plain(1 + 101 * row % 370, row, before_data),
            f"noisy/{row}.wav": plain(900 - row, row + 10),
            f"text/{row}.txt": b"word " * row,
            f"extra/{row}.pt": pt({"number": row}),
        }
        write(tmp_path, files)
    names = ["codes", "wavs", "text", "noisy", "extra"]
    dataset = GenericDataset(tmp_path, names, sample_rate=16000)
    usual_rows.clear()
    batches, _ = epoch(dataset, pad_value=pad_value)
    assert not usual_rows
    samples = list(GenericDataset(tmp_path, names, decoder="stock"))
    expected = [autocollate(samples[start : start + 4], pad_value) for start in (0, 4, 8)]
    assert_equal(batches, expected)
    assert list(batches[0]) == list(expected[0])
    assert_as_usual(dataset, pad_value=pad_value)


UNUSUAL = {
    "stereo": audio(noise(99, 2)),
    "another rate": audio(noise(99), rate=8000),
    "24 bits": audio(noise(98), subtype="PCM_24"),
    "floats": audio(noise(99), subtype="FLOAT"),
    "big-endian": audio(noise(99), endian="BIG"),
    "FLAC": audio(noise(99), "FLAC"),
    "a tag before": plain(99, before_data=TAG),
    "a tag after": plain(99) + TAG,
    "cut short": plain(99)[:-20],
    "half a sample more": plain(99) + b"\x01",
    "joined": plain(99) + plain(20),
    "no sound": plain(0),
    "empty": b"",
    "too large": plain(3000),
}


@pytest.mark.parametrize("row", ["row4", "row6"])
@pytest.mark.parametrize("on_error", ["fail", "skip"])
@pytest.mark.parametrize("content", UNUSUAL.values(), ids=UNUSUAL)
def test_an_unusual_file_among_plain_ones(tmp_path, content, on_error, row):
    root = clips(tmp_path, 12, **{row: content})
    assert_as_usual(GenericDataset(root, "wavs", on_error=on_error, max_sample_bytes=8000))


@pytest.mark.parametrize("options", [{"sample_rate": 8000}, {"channels": "keep"}, {"crop": 0.004}])
def test_options_that_change_the_sound_are_applied(tmp_path, options):
    assert_as_usual(GenericDataset(clips(tmp_path), "wavs", **options))


@given(st.integers(0, 43), st.integers(0, 255), st.sampled_from([(0,), (2,), (0, 1, 2, 3)]))
def test_any_changed_byte_of_a_header(at, value, rows):
    files = {f"row{row}": bytearray(plain(60, row)) for row in rows}
    for content in files.values():
        content[at] = value
    with tempfile.TemporaryDirectory() as folder:
        assert_as_usual(GenericDataset(clips(Path(folder), 4, **files), "wavs"))


def test_a_file_that_is_replaced_between_its_size_and_its_bytes(tmp_path, monkeypatch):
    dataset, size = GenericDataset(clips(tmp_path, 4), "wavs"), wav_batch.WavBatch._size

    def replacing(self, path):
        before = size(self, path)
        Path(path).write_bytes(plain(900))
        return before

    monkeypatch.setattr(wav_batch.WavBatch, "_size", replacing)
    assert_equal(epoch(dataset)[0], [autocollate(list(dataset))])


def test_it_is_tried_again_some_time_after_an_unusual_file(tmp_path, usual_rows, monkeypatch):
    monkeypatch.setattr(lane, "SAMPLES_BEFORE_RETRY", 8)
    monkeypatch.setattr("loaderbench.loading.direct.readahead.waits", lambda: 0)
    dataset = GenericDataset(clips(tmp_path, 16, row5=UNUSUAL["stereo"]), "wavs")
    usual_rows.clear()
    epoch(dataset)
    assert usual_rows == list(range(4, 12))


@pytest.mark.parametrize(("size", "first"), [(1, 1), (2, 0), (4, 0)])
def test_files_that_make_it_wait_are_left_to_be_read_ahead(tmp_path, usual_rows, monkeypatch, size, first):
    monkeypatch.setattr(wav_batch, "waits", itertools.count().__next__)  # each read waits once
    dataset = GenericDataset(clips(tmp_path), "wavs")
    usual_rows.clear()
    list(DirectLoader(dataset, size, num_workers=0))
    assert usual_rows == list(range(first, 8))


@pytest.fixture
def cold_disk(monkeypatch):
    """Every read waits, though not for long. Gives the names of the files that the kernel was told to fetch."""
    names, advise = [], os.posix_fadvise

    def recorded(descriptor, *advice):
        names.append(Path(os.readlink(f"/proc/self/fd/{descriptor}")).name)
        advise(descriptor, *advice)

    monkeypatch.setattr(os, "posix_fadvise", recorded)
    monkeypatch.setattr("loaderbench.catalog.base.is_on_local_disk", lambda path: True)
    for module in (wav_batch, readahead):
        monkeypatch.setattr(module, "waits", itertools.count().__next__)
        monkeypatch.setattr(module, "WORTH_A_THREAD", 60)
    return names


def test_cold_files_are_announced_once_and_none_is_left_open(tmp_path, usual_rows, cold_disk):
    dataset = GenericDataset(clips(tmp_path, 50), "wavs")
    usual_rows.clear()
    for number, _ in enumerate(DirectLoader(dataset, 8, num_workers=0)):
        if number == 2:
            assert "49.wav" in cold_disk
            assert not [file for file in psutil.Process().open_files() if file.path.endswith(".wav")]
    assert usual_rows == list(range(8)) and cold_disk == [f"{row:02}.wav" for row in range(3, 50)]
    assert_as_usual(dataset)


@pytest.mark.parametrize("on_error", ["fail", "skip"])
@pytest.mark.parametrize("content", [UNUSUAL["stereo"], b"no sound"], ids=["stereo", "broken"])
def test_an_unusual_file_among_cold_ones(tmp_path, cold_disk, content, on_error):
    assert_as_usual(GenericDataset(clips(tmp_path, 24, row13=content), "wavs", on_error=on_error))


@pytest.mark.parametrize("cause", ["long waits", "a file server"])
def test_cold_files_are_left_to_the_pipeline_on_slow_storage(tmp_path, usual_rows, cold_disk, monkeypatch, cause):
    if cause == "long waits":
        monkeypatch.setattr(wav_batch, "WORTH_A_THREAD", 0)
    else:
        monkeypatch.setattr("loaderbench.catalog.base.is_on_local_disk", lambda path: False)
    dataset = GenericDataset(clips(tmp_path, 24), "wavs")
    usual_rows.clear()
    epoch(dataset)
    assert usual_rows == list(range(24))
