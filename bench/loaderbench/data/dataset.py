"""GenericDataset: annotation folders as a map-style PyTorch dataset."""

import operator
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch.utils.data import Dataset

from loaderbench.columns import StringArray
from loaderbench.data.index import Index, build_index, concerns
from loaderbench.data.sharing import built_by_rank_zero
from loaderbench.decoders import DECODERS, decode
from loaderbench.decoders.options import Options
from loaderbench.errors import DataError, printable
from loaderbench.files import read_whole
from loaderbench.payload import DEFAULT_SAMPLE_LIMIT, Encoded, Tally, last_suffix

Sample = dict[str, Any]


class GenericDataset(Dataset[Any]):
    """Samples joined by key across annotation folders: ``{"key": "s1/a", "wavs": Tensor, ...}``.

    Args:
        root: The folder that holds the annotation folders.
        annotations: ``NAME[=GLOB][:SUFFIX]`` for each field, as for ``-a``.
        decoder: ``"fast"`` or ``"stock"``; their values are equal.
        sample_rate: Resample audio to this rate; None keeps each file's own.
        channels: ``"mono"`` averages to ``[T]``; ``"keep"`` gives ``[C, T]``.
        transform: Called on each sample; returns the sample to deliver.
        missing: For a sample that lacks an annotation: ``"drop"``, ``"fail"``, or ``"keep"``, which
            delivers an empty tensor or string in that field.
        on_error: For an unreadable file: ``"fail"`` raises DataError; ``"skip"`` warns and gives None,
            which ``autocollate`` leaves out.
        max_sample_bytes: Refuse a file that decodes to more than this.
        share_index: Under torch.distributed, let rank 0 list the folders for all. Every rank must then
            construct the dataset at the same point.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        annotations: Sequence[str] | str = (),
        *,
        missing: str = "drop",
        decoder: str = "fast",
        sample_rate: int | None = None,
        channels: str = "mono",
        transform: Callable[[Sample], Any] | None = None,
        on_error: str = "fail",
        max_sample_bytes: int = DEFAULT_SAMPLE_LIMIT,
        share_index: bool = False,
    ) -> None:
        options = Options(decoder, sample_rate, channels, max_sample_bytes)
        if on_error not in ("fail", "skip"):
            raise ValueError(f"on_error must be 'fail' or 'skip', not {on_error!r}")
        build = partial(build_index, root, annotations, missing)
        self._open(built_by_rank_zero(build) if share_index else build(), options, transform, on_error)
        for concern in concerns(self.index.found, missing):
            warnings.warn(concern, stacklevel=2)

    @classmethod
    def _over(cls, index: Index, options: Options, transform: Any = None, on_error: str = "fail") -> Self:
        """A dataset over an index that exists already, perhaps built by another rank."""
        dataset = cls.__new__(cls)
        dataset._open(index, options, transform, on_error)
        return dataset

    def _open(self, index: Index, options: Options, transform: Any, on_error: str) -> None:
        self.index, self.options, self.transform, self.on_error = index, options, transform, on_error
        self._kinds = index.source.kinds
        self._rates: set[str] = set()

    @property
    def keys(self) -> StringArray:
        return self.index.source.keys

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> Any:
        tally = Tally()
        samples = self.load([range(len(self))[operator.index(index)]], tally)
        for problem in tally.unreadable:
            warnings.warn(problem, stacklevel=2)
        if tally.files["repaired"]:
            warnings.warn("A WAV header has a wrong data size; the frames present were loaded.", stacklevel=2)
        rates = {name for name in tally.files if name.endswith(" Hz")}
        if not rates <= self._rates and not self.options.sample_rate:
            self._rates |= rates
            if len(self._rates) > len(rates):
                warnings.warn(f"Mixed sample rates ({', '.join(sorted(self._rates))}); set sample_rate=.", stacklevel=2)
        return samples[0] if samples else None

    def load(self, rows: Iterable[int], tally: Tally) -> list[Any]:
        """The samples in ``rows``, less any that were skipped. What they took is added to ``tally``."""
        samples = []
        for row in rows:
            key, heard = self.keys[row], tally.audio_seconds
            try:
                fields = self.index.source.read(row, key, self.options.max_sample_bytes, tally)
                sample: Sample = {"key": key}
                for name, kind in self._kinds.items():
                    if name in fields:
                        sample[name] = decode(fields[name], self.options, tally)
                    else:
                        sample[name] = "" if kind == "text" else torch.empty(0)
            except DataError as error:
                if self.on_error == "fail":
                    raise
                tally.audio_seconds = heard
                tally.unreadable.append(str(error).rpartition(" Replace the file")[0] or str(error))
                continue
            if (delivered := self.transform(sample) if self.transform else sample) is None:
                raise DataError(f"The transform returned None for '{printable(key)}'. Return the sample.")
            samples.append(delivered)
        tally.samples += len(samples)
        return samples


def load_tensor(
    path: str | os.PathLike[str],
    *,
    decoder: str = "fast",
    sample_rate: int | None = None,
    channels: str = "mono",
    max_sample_bytes: int = DEFAULT_SAMPLE_LIMIT,
) -> Any:
    """Load one file as GenericDataset would: a tensor, a container of tensors, or a string."""
    name = os.fspath(path)
    if last_suffix(name) not in DECODERS:
        raise DataError(f"No decoder reads {printable(name)}. Its name must end in {' '.join(DECODERS)}.")
    options, tally = Options(decoder, sample_rate, channels, max_sample_bytes), Tally()
    value = decode(Encoded(read_whole(name, max_sample_bytes), name), options, tally)
    if tally.files["repaired"]:
        warnings.warn(f"{printable(name)} has a wrong data size; the frames present were loaded.", stacklevel=2)
    return value
