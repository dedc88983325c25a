"""The arguments that a DirectLoader shares with a DataLoader, budgets, and mixed corpora."""

import gc
import itertools
import json
import warnings
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, DataLoader, Subset, get_worker_info, random_split

import transforms
from helpers import BOTH, QUICK, assert_equal, audio, corpus, noise, pasted, write
from loaderbench import DataError, DirectLoader, GenericDataset, autocollate
from loaderbench.catalog import durations
from loaderbench.cli import main
from loaderbench.loading import lengths
from loaderbench.loading.stages.pipeline import pipeline_of


def keys(loader):
    return [key for batch in loader for key in batch["key"]]


def padded(samples):
    wavs = pad_sequence([sample["wavs"] for sample in samples], batch_first=True)
    return wavs[:, ::2], {"lengths": np.array([len(sample["wavs"]) for sample in samples])}, autocollate(samples)


@pytest.mark.parametrize("collate_fn", [padded, partial(autocollate, pad_value=3, left=True), list])
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4, "drop_last": True},
        {"batch_size": 2, "sampler": [5, 5, -1, np.int64(0), torch.tensor(7)]},
        {"batch_sampler": [[3], [20, 1, 2], np.array([3, 4])]},
    ],
)
def test_equal_to_a_data_loader(data, collate_fn, options):
    dataset = GenericDataset(data, BOTH[1:])
    ours = DirectLoader(dataset, collate_fn=collate_fn, num_workers=1, **options)
    theirs = DataLoader(dataset, collate_fn=collate_fn, **options)
    listed = partial(torch.utils._pytree.tree_map_only, np.ndarray, np.ndarray.tolist)
    assert len(ours) == len(theirs)
    assert_equal(listed(list(ours)), listed(list(theirs)))


def test_a_collate_function_runs_in_a_worker_that_knows_itself_and_its_tensors_use_the_buffers(data):
    def init(number):
        get_worker_info().dataset.transform = lambda sample: sample | {"init": number}

    def collate(samples):
        info = get_worker_info()
        return samples[0]["init"], info.id, info.num_workers, autocollate(samples)["wavs"].is_shared(), torch.rand(100)

    options = {"collate_fn": collate, "worker_init_fn": init, "multiprocessing_context": "fork"}
    loader = DirectLoader(GenericDataset(data, "wavs"), num_workers=2, **options)
    seen = [(*batch[:4], batch[4].data_ptr(), batch[4][0].item()) for batch in loader]
    assert [each[:4] for each in seen[:2]] == [(0, 0, 2, False), (1, 1, 2, False)]
    assert len({each[4] for each in seen}) <= 8 and len({each[5] for each in seen}) == 21
    with pytest.raises(ZeroDivisionError):
        list(DirectLoader(range(3), num_workers=1, worker_init_fn=lambda n: 1 / n, multiprocessing_context="fork"))


def test_a_workers_collector_leaves_inherited_objects_alone():
    inherited = []

    def collector_sees(_):
        own = []
        seen = set(map(id, gc.get_objects()))
        return id(inherited) in seen, id(own) in seen

    loader = DirectLoader(range(1), num_workers=1, collate_fn=collector_sees, multiprocessing_context="fork")
    assert list(loader) == [(False, True)]


def test_subsets_and_concatenations_keep_the_single_pass_and_the_lengths(data, tmp_path, monkeypatch):
    assert main(["convert", str(corpus(tmp_path / "b", 30, seed=1)), *BOTH, "--backend", "memmap", "--to", "map"]) == 0
    one, other = GenericDataset(data, BOTH[1:]), GenericDataset("map")
    dataset = random_split(ConcatDataset([one, Subset(other, range(29, 3, -1)), one]), [0.8, 0.2])[0]
    expected = list(DataLoader(dataset, 4, collate_fn=autocollate))
    monkeypatch.setattr(type(one._catalog.codecs["wavs"]), "finish", None)  # which only the slower way calls
    assert_equal(list(DirectLoader(dataset, 4, num_workers=0)), expected)
    for options in ({"batch_size": 4, "bucket": True}, {"batch_seconds": 1}):
        batches = list(DirectLoader(dataset, num_workers=0, **options))
        assert sorted(keys(batches)) == sorted(keys(expected))
        assert sum(b["wavs"].numel() for b in batches) < 0.9 * sum(b["wavs"].numel() for b in expected)


def test_a_subset_that_changes_between_epochs_is_followed(data):
    subset = Subset(GenericDataset(data, "wavs"), [0, 1])
    loader = DirectLoader(subset, num_workers=1)
    assert keys(loader) == ["0000000", "0000001"]
    subset.indices = [7, 8, 9]
    assert len(loader) == 3 and keys(loader) == ["0000007", "0000008", "0000009"]


def test_weights_set_each_share_and_a_corpus_is_used_up_before_it_repeats():
    dataset = ConcatDataset(
        [[{"key": f"{name}{n}"} for n in range(size)] for name, size in zip("abc", (85, 10, 5), strict=True)]
    )
    loader = DirectLoader(dataset, 10, True, weights=[1, 3, 0], num_workers=0)
    epochs = [keys(loader) for _ in range(3)]
    for epoch in epochs:
        assert Counter(key[0] for key in epoch) == {"a": 25, "b": 75}
        assert all(1 <= sum(key[0] == "a" for key in epoch[at : at + 10]) <= 4 for at in range(0, 100, 10))
    counts = Counter(itertools.chain(*epochs))
    assert {n for key, n in counts.items() if key[0] == "a"} == {1} and {counts[f"b{n}"] for n in range(10)} == {22, 23}


def test_a_sample_that_is_drawn_again_gets_other_random_numbers(data):
    dataset = GenericDataset(data, "wavs", crop=0.01, transform=transforms.noisy)
    mixed = ConcatDataset([Subset(dataset, [0]), Subset(dataset, [1, 2, 3])])
    for loader in (DirectLoader(dataset, 4, sampler=[0] * 4), DirectLoader(mixed, 4, weights=[1, 0])):
        (batch,) = loader
        assert (
            len(set(batch["key"])) == 1 and len(batch["drawn"].unique(dim=0)) == len(batch["wavs"].unique(dim=0)) == 4
        )


def test_a_budget_goes_by_true_lengths_which_are_found_once_and_kept_in_the_index(tmp_path, monkeypatch):
    files = {f"wavs/silent{n}.flac": audio(np.zeros(16000), "FLAC") for n in range(6)}
    files |= {f"wavs/loud{n}.wav": audio(noise(12000, 2), rate=48000, subtype="FLOAT") for n in range(12)}
    honest = audio(noise(16000))
    files |= {
        "wavs/unfinished.wav": honest[:40] + (100).to_bytes(4, "little") + honest[44:],
        "wavs/long.wav": audio(noise(80000)),
    }
    root, measured = write(tmp_path / "data", files), []

    def seconds_of(catalog, rows, tick, real=durations.seconds_of):
        measured.extend(rows)
        return real(catalog, rows, tick)

    monkeypatch.setattr(durations, "seconds_of", seconds_of)
    for _ in range(2):
        dataset = GenericDataset(root, "wavs", sample_rate=8000, index="index")
        loader = DirectLoader(dataset, shuffle=True, batch_seconds=3, num_workers=0)
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            batches = [*loader, *loader]
        assert [str(each.message)[:40] for each in heard if "budget" in str(each.message)] == [
            "1 of the samples are longer than batch_s"
        ]
        assert [batch["key"] for batch in batches if batch["wavs"].numel() > 3 * 8000] == [["long"]] * 2
        assert len(loader) == 5 and len(keys(batches)) == 40
    assert len(measured) == 20


def test_a_false_duration_that_escapes_the_check_fails_its_batch_and_spoils_no_state(data, monkeypatch):
    true_seconds = lengths.seconds(pipeline_of(GenericDataset(data, "wavs")))
    monkeypatch.setattr(lengths, "seconds", lambda *_: true_seconds)
    (data / "wavs/0000004.wav").write_bytes(audio(noise(80000)))
    loader, seen, errors = DirectLoader(GenericDataset(data, "wavs"), batch_seconds=1, num_workers=0), [], []
    batches = iter(loader)
    for _ in range(len(loader)):
        try:
            seen.append(next(batches)["wavs"].numel() / 16000)
        except DataError as error:
            errors.append(str(error))
    assert max(seen) <= 1 and len(errors) == 1 and "false duration" in errors[0]
    assert "early" not in loader.state_dict()["progress"]


def test_tokens_are_budgeted_from_files_and_from_a_manifest(data, tmp_path):
    lines = [json.dumps({"id": str(n), "codes": list(range(1 + n % 9))}) for n in range(40)]
    (tmp_path / "codes.jsonl").write_text("\n".join(lines))
    for dataset, name in [
        (GenericDataset(data, "speech_tokens"), "speech_tokens"),
        (GenericDataset("codes.jsonl", "codes"), "codes"),
    ]:
        shapes = [batch[name].shape for batch in DirectLoader(dataset, shuffle=True, batch_tokens=30, num_workers=0)]
        assert 24 <= max(shape[0] * shape[-1] for shape in shapes) <= 30 and sum(s[0] for s in shapes) == len(dataset)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_seconds": 0}, "above 0"),
        ({"batch_seconds": float("nan")}, "above 0"),
        ({"batch_seconds": 1, "batch_tokens": 1}, "not both"),
        ({"batch_tokens": 10}, "annotation of arrays"),
        ({"weights": [1]}, "needs a ConcatDataset"),
        ({"sampler": [0], "shuffle": True}, "sets the order"),
        ({"batch_sampler": [[0]], "batch_size": 2}, "makes the batches"),
        ({"sampler": itertools.repeat(0)}, "End it with each epoch"),
        ({"sampler": [21]}, "index 21, but the dataset has 21"),
        ({"sampler": ["a"]}, "must give integers"),
        ({"batch_sampler": [0, 1]}, "lists of integers"),
        ({"collate_fn": list, "left": True}, "pad in that"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(data, options, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        next(iter(DirectLoader(GenericDataset(data, "wavs"), num_workers=0, **options)))


def test_workers_stay_when_a_framework_takes_only_as_many_batches_as_there_are(data):
    options = {"num_workers": 1, "collate_fn": transforms.process_id, "persistent_workers": True}
    loader = DirectLoader(GenericDataset(data, "wavs"), 8, **options)
    assert len({pid for _ in range(3) for pid in itertools.islice(loader, len(loader))}) == 1


def test_the_benchmark_takes_budgets_and_crops_and_its_step_grows_with_the_padding(run, tmp_path):
    data = corpus(tmp_path / "d", 100)
    flags = (data, *QUICK, "--max-seconds", 0, "--num-workers", 0, "--step-time", 0.004, "--step-size", 1)
    engines = ("--engine", "torch", "direct", "accelerate")
    status, result, output = run(*flags, *engines, "--batch-seconds", 1, "--crop", 0.25, "--crop-with", "speech_tokens")
    seconds = sum(min(len(sample["wavs"]) / 16000, 0.25) for sample in GenericDataset(data, "wavs"))
    assert status == 0 and "batch size 1 s a rank" in output, output
    for case in result["cases"]:
        (rank,) = case["epochs"][1]["ranks"]
        assert (rank["samples"], rank["audio_seconds"]) == (100, pytest.approx(seconds))
        assert case["summary"]["padding_share"] < 0.08 and seconds <= rank["batches"] < 1.3 * seconds
    for space in pasted(output):
        assert space["batch"]["wavs"].numel() <= 16000 and space["batch"]["wavs"].shape[1] <= 4000
    assert run(*flags, "--batch-seconds", 1, "--batch-size", 4)[0] == run(data, *BOTH, "--step-size", 1)[0] == 2


def test_a_step_lasts_as_its_padded_size_says(monkeypatch):
    from loaderbench.harness.measure import loop
    from loaderbench.harness.measure.consume import Consumer
    from loaderbench.observer import Delivery, Tally

    slept = []
    monkeypatch.setattr(loop.time, "sleep", slept.append)
    batches = [Delivery({}, Tally(4, longest=10)), Delivery({}, Tally(2, longest=5))]
    loop.time_epoch(batches, Consumer(torch.device("cpu")), loop.LoopSettings(step_time=0.2, step_size=20))
    assert slept == [0.4, 0.1]


@pytest.mark.slow
@pytest.mark.parametrize(("command", "answer"), [("tune", "recommendation"), ("diagnose", "diagnosis")])
def test_tune_and_diagnose_take_them(run, tmp_path, command, answer):
    flags = ("--batch-seconds", 1, "--crop", 0.2, "--step-time", 0.005, "--step-size", 1, "--budget", 8)
    status, result, output = run(command, corpus(tmp_path / "d", 200), *BOTH, *flags)
    assert status == 0 and result[answer] and all(case["status"] != "failed" for case in result["cases"]), output
