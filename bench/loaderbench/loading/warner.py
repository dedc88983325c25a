"""The warnings about samples that a dataset or a loader has delivered."""

import warnings

from loaderbench.observer import REPAIRED, Observer, Tally


class Warner(Observer):
    """Turns what tallies report into Python warnings."""

    def __init__(self) -> None:
        self._rates: set[tuple[str, int]] = set()
        self._image_channels: dict[str, int] = {}

    def counted(self, tally: Tally) -> None:
        for problem in tally.unreadable:
            warnings.warn(problem, stacklevel=4)
        if tally.files.repaired:
            warnings.warn(f"An audio file {REPAIRED} `loaderbench inspect --check` names such files.", stacklevel=4)
        for name, bits in tally.files.image_channels.items():
            seen = self._image_channels.get(name, 0)
            self._image_channels[name] = seen | bits
            if seen.bit_count() < 2 <= (seen | bits).bit_count():
                advice = "A batch pads the channels that one lacks with zeros; make them alike in a transform."
                warnings.warn(f"The images of '{name}' mix grey, colour or alpha. {advice}", stacklevel=4)
        if new := tally.delivered_rates - self._rates:
            self._rates |= new
            for name in sorted({name for name, _ in new}):
                if len(rates := sorted(rate for each, rate in self._rates if each == name)) > 1:
                    listed = ", ".join(f"{rate} Hz" for rate in rates)
                    warnings.warn(f"Mixed sample rates ({listed}) in '{name}'; set sample_rate=.", stacklevel=4)
