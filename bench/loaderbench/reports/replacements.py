"""The calls of ours that replace the extractors and resamplers in which a user's loader spends its time."""

import re
from typing import NamedTuple

from loaderbench.reports import units
from loaderbench.reports.document import Code
from loaderbench.results.schema import Diagnosis

_LEAST_SHARE = 0.1  # of the work on a batch
_LOG_MEL, _RESAMPLE = "LogMel", "resample"


class _Replacement(NamedTuple):
    pattern: str  # of "the user's function: the library's call"
    imported: str
    same_as: str  # the settings whose values the line gives
    line: str  # with a name for each argument whose default is not the library's, so that none is taken silently


_REPLACEMENTS = [
    _Replacement(
        r"Whisper(FeatureExtractor|Processor|Fbank)|whisper\.audio\.log_mel_spectrogram",
        _LOG_MEL,
        "WhisperFeatureExtractor with its defaults, which pads or cuts a clip to 30 s",
        "log_mel = LogMel.whisper(n_mels)",
    ),
    _Replacement(
        r"compliance\.kaldi\.fbank",
        _LOG_MEL,
        "kaldi.fbank with only these arguments; keep any scaling by 32768 of your own",
        "log_mel = LogMel.kaldi(n_mels, sample_rate, dither, scale=1)",
    ),
    _Replacement(
        r"lhotse\.features\.kaldi\..*\b(Fbank|Wav2LogFilterBank)\.",
        _LOG_MEL,
        "Lhotse's Fbank with only these two arguments",
        "log_mel = LogMel.kaldi(n_mels, sample_rate, scale=1, snip_edges=False, high_freq=-400)",
    ),
    _Replacement(
        r"torchaudio\..*\bMelSpectrogram\.",
        _LOG_MEL,
        "MelSpectrogram with only these (power is 2 unless set), then .clamp(min=floor).log()",
        "log_mel = LogMel.torchaudio(sample_rate, n_fft, hop_length, n_mels, power, floor)",
    ),
    _Replacement(
        r"^mel_spectrogram\w*: torch\.(functional\.)?stft",
        _LOG_MEL,
        "mel_spectrogram of HiFi-GAN and BigVGAN",
        "log_mel = LogMel.hifigan(sample_rate, n_fft, hop_length, win_length, n_mels, f_min, f_max)",
    ),
    _Replacement(
        r"(torchaudio|lhotse\.augmentation)\..*\b(Resample\.|resample$)",
        _RESAMPLE,
        "torchaudio's Resample with only the two rates, so with its default filter",
        'waveform = resample(waveform, old_rate, new_rate, "torchaudio")',
    ),
    _Replacement(
        r"(torchaudio|lhotse\.augmentation)\..*\b(Speed(Perturbation)?\.|speed$)",
        _RESAMPLE,
        "torchaudio's speed",
        'waveform = resample(waveform, round(rate * speed), rate, "torchaudio")',
    ),
    _Replacement(
        r": (librosa\..*|soxr)\.resample$",
        _RESAMPLE,
        "librosa.resample with only the two rates, so with soxr_hq",
        "waveform = resample(waveform, old_rate, new_rate)",
    ),
]


def replacements(found: Diagnosis) -> list[str | Code]:
    """Return a sentence and the lines to paste, or nothing if no call that we can replace takes much time."""
    calls = [(f"{spot.function}: {call.function}", call.share) for spot in found.hot_spots for call in spot.calls]
    shares = {each: sum(share for name, share in calls if re.search(each.pattern, name)) for each in _REPLACEMENTS}
    if not (chosen := [each for each, share in shares.items() if share >= _LEAST_SHARE]):
        return []
    names = sorted({each.imported for each in chosen})
    lines = [f"from loaderbench.features import {', '.join(names)}"]
    for each in chosen:
        lines += [f"# As {each.same_as}", each.line]
    if _LOG_MEL in names:
        lines.append("features = log_mel(waveform)")
    sentence = (
        f"For {units.percent(sum(shares[each] for each in chosen))} of the work on a batch, loaderbench has faster "
        "calls. They give your values only if your settings are those in the comments, which watch cannot see. "
        "Fill in your arguments, and compare one clip before you train."
    )
    return [sentence, Code(lines)]
