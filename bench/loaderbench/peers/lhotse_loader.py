"""Lhotse: cuts over the loose files, its sampler, and a dataset that turns a CutSet into a batch."""

from typing import Any

from lhotse import CutSet, Recording
from lhotse.dataset import SimpleCutSampler
from torch.utils.data import DataLoader, Dataset

from loaderbench.errors import UsageError
from loaderbench.harness.case import Case
from loaderbench.loading.stages.collate import autocollate
from loaderbench.peers import common


class _CutDataset(Dataset[Any]):
    def __init__(self, audio: str, rate: int | None) -> None:
        self._audio, self._rate = audio, rate

    def __getitem__(self, cuts: Any) -> Any:
        samples = []
        for cut in cuts:
            sound = cut.load_audio()
            sound = common.resampled(sound[0] if len(sound) == 1 else sound, cut.sampling_rate, self._rate)
            samples.append({**common.load(cut.custom["others"], self._rate), self._audio: sound})
        return autocollate(samples)


def build(case: Case, rank: int, world_size: int) -> Any:
    records = common.records(case)
    audio = next((name for name, path in records[0].items() if name != "key" and common.is_audio(path)), None)
    if audio is None:
        raise UsageError("Lhotse's cuts need an audio annotation.")
    cuts = []
    for record in records[rank::world_size]:  # Lhotse's sampler would repeat cuts to even out the ranks
        cut = Recording.from_file(record.pop(audio), recording_id=record["key"]).to_cut()
        cut.custom = {"others": record}
        cuts.append(cut)
    sampler = SimpleCutSampler(
        CutSet.from_cuts(cuts), max_cuts=case.batch_size, shuffle=case.shuffle, seed=case.seed, world_size=1, rank=0
    )
    return DataLoader(
        _CutDataset(audio, case.sample_rate), sampler=sampler, batch_size=None, **common.worker_options(case)
    )
