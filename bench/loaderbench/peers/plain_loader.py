"""The Dataset that most people write: librosa, NumPy and torch called on paths, with none of our checks."""

from typing import Any

import librosa
import torch
from torch.utils.data import DataLoader, Dataset

from loaderbench.harness.case import Case
from loaderbench.loading.stages.collate import autocollate
from loaderbench.peers import common


class _PlainDataset(Dataset[common.Fields]):
    def __init__(self, records: list[common.Fields], rate: int | None) -> None:
        self._records, self._rate = records, rate

    def __len__(self) -> int:
        return len(self._records)

    def _load(self, path: str) -> Any:
        if common.is_audio(path):
            return torch.from_numpy(librosa.load(path, sr=self._rate)[0])
        return common.decoded(path, None)

    def __getitem__(self, row: int) -> common.Fields:
        return {name: value if name == "key" else self._load(value) for name, value in self._records[row].items()}


def build(case: Case, rank: int, world_size: int) -> Any:
    dataset = _PlainDataset(common.records(case)[rank::world_size], case.sample_rate)
    return DataLoader(dataset, case.batch_size, case.shuffle, collate_fn=autocollate, **common.worker_options(case))
