"""A seeded, speech-like corpus, for trying the benchmark without a dataset."""

import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import soundfile

from loaderbench.columns import Array
from loaderbench.errors import UsageError, printable
from loaderbench.io.files import write_atomically

_BY_LIBSNDFILE = {
    "wav": ("WAV", None),
    "flac": ("FLAC", None),
    "mp3": ("MP3", None),
    "ogg": ("OGG", "VORBIS"),
    "oga": ("OGG", "VORBIS"),
    "opus": ("OGG", "OPUS"),
    "aiff": ("AIFF", None),
    "sph": ("NIST", None),
    "wv1": ("NIST", None),
}
_BY_PYAV = {"m4a": ("mp4", "aac"), "mp4": ("mp4", "aac"), "aac": ("adts", "aac"), "webm": ("webm", "libopus")}
_BY_PILLOW = {"jpg": "JPEG", "png": "PNG", "webp": "WEBP"}
FORMATS = (*_BY_LIBSNDFILE, *_BY_PYAV, "npy", "pt", "safetensors", "txt", *_BY_PILLOW)
_USUAL_RATES, _OPUS_RATES = (
    (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000),
    (8000, 12000, 16000, 24000, 48000),
)
_RATES = dict.fromkeys(("mp3", "m4a", "mp4", "aac"), _USUAL_RATES) | dict.fromkeys(("opus", "webm"), _OPUS_RATES)
_FRAMES_A_WRITE = 2**16  # libvorbis overflows its stack on many more
_PICTURE_SIDES, _PICTURE_KNOTS = (224, 512), 24
_MARKER = ".loaderbench-synth.json"
_TOKENS_A_SECOND, _CODEBOOKS, _CODEBOOK_SIZE = 50, 8, 1024
_SYLLABLES = [consonant + vowel for consonant in "bdklmnrst" for vowel in "aeiou"]


class Recipe(msgspec.Struct, frozen=True):
    samples: int = 2000
    annotations: dict[str, str] = msgspec.field(default_factory=lambda: {"wavs": "wav", "speech_tokens": "npy"})
    sample_rate: int = 16000
    min_seconds: float = 1.0
    max_seconds: float = 12.0
    seed: int = 0


def _speech(random: np.random.Generator, frames: int, rate: int) -> Array:
    """Make a sound that compresses about as speech does: harmonics of a gliding pitch, in syllables, over noise."""
    step = rate // 8  # pitch and loudness take a new course eight times a second
    ramp = np.arange(step, dtype=np.float32) / step

    def contour(low: float, high: float) -> Array:
        knots = random.uniform(low, high, (frames // step + 2, 1)).astype(np.float32)
        return np.asarray(knots[:-1] + np.diff(knots, axis=0) * ramp).ravel()[:frames]

    # The phase is a 32-bit fraction of a cycle, whose top ten bits index one cycle of twelve harmonics.
    pitch = random.uniform(90, 240) / rate * 2**32
    phase = np.cumsum(contour(0.8 * pitch, 1.25 * pitch).astype(np.uint32), dtype=np.uint32)  # wraps each cycle
    harmonics = np.arange(1, 13)
    cycle = random.uniform(0.2, 1, 12) / harmonics @ np.sin(np.outer(harmonics, np.arange(1024) * np.pi / 512))
    voice = (cycle * 8000).astype(np.float32).take(phase >> 22)
    noise = random.random(frames, np.float32) - 0.5
    return np.asarray((voice + noise * 1000) * np.maximum(contour(-0.3, 1), 0) + noise * 30, np.int16)


def _write_with_pyav(file: io.BytesIO, samples: Array, rate: int, container: str, codec: str) -> None:
    try:
        import av
    except ImportError:
        raise UsageError(f"Writing {container} needs the extra loaderbench[av]: pip install av") from None
    with av.open(file, "w", format=container, options={"fflags": "+bitexact"}) as output:
        stream = output.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
        frame.sample_rate, frame.pts = rate, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])


def _picture(random: np.random.Generator) -> Any:
    """Make a picture that compresses about as a photograph does: smooth colours under grain."""
    from PIL import Image

    width, height = random.integers(*_PICTURE_SIDES, 2).tolist()
    knots = Image.fromarray(random.integers(0, 240, (_PICTURE_KNOTS, _PICTURE_KNOTS, 3), np.uint8))
    smooth = np.asarray(knots.resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray(smooth + random.integers(0, 16, (height, width, 1), np.uint8))


def _contents(recipe: Recipe, number: int) -> dict[str, bytes]:
    """One sample in each format. Its sound and tokens depend on the seed and its number alone."""
    lengths, voice, tokens, words, colours = np.random.default_rng([recipe.seed, number]).spawn(5)
    seconds = lengths.uniform(recipe.min_seconds, recipe.max_seconds)
    formats = set(recipe.annotations.values())
    files = {name: io.BytesIO() for name in formats}
    if sounds := formats & {*_BY_LIBSNDFILE, *_BY_PYAV}:
        samples = _speech(voice, max(1, round(seconds * recipe.sample_rate)), recipe.sample_rate)
        for name in sounds:
            if name in _BY_PYAV:
                _write_with_pyav(files[name], samples, recipe.sample_rate, *_BY_PYAV[name])
                continue
            format, subtype = _BY_LIBSNDFILE[name]
            with soundfile.SoundFile(files[name], "w", recipe.sample_rate, 1, subtype, format=format) as sound:
                for start in range(0, len(samples), _FRAMES_A_WRITE):
                    sound.write(samples[start : start + _FRAMES_A_WRITE])
    if pictures := formats & _BY_PILLOW.keys():
        picture = _picture(colours)
        for name in pictures:
            picture.save(files[name], _BY_PILLOW[name])
    codes = tokens.integers(_CODEBOOK_SIZE, size=(_CODEBOOKS, max(1, round(seconds * _TOKENS_A_SECOND))))
    if "npy" in formats:
        np.save(files["npy"], codes)
    if "pt" in formats:
        import torch

        torch.save(torch.from_numpy(codes), files["pt"])
    if "safetensors" in formats:
        from safetensors.numpy import save

        files["safetensors"].write(save({"codes": codes}))
    if "txt" in formats:
        pairs = words.choice(_SYLLABLES, (1 + int(2 * seconds), 2))
        files["txt"].write(" ".join(map("".join, pairs)).encode() + b"\n")
    return {name: file.getvalue() for name, file in files.items()}


def _check(recipe: Recipe) -> None:
    if recipe.samples < 1 or recipe.seed < 0 or not 0 < recipe.min_seconds <= recipe.max_seconds <= 3600:
        raise UsageError("Give --samples of 1 or more, --seed of 0 or more, and 0 < MIN <= MAX <= 3600 seconds.")
    for kind in recipe.annotations.values():
        if kind in _RATES and recipe.sample_rate not in _RATES[kind]:
            raise UsageError(f"{kind.upper()} needs a --sample-rate out of {', '.join(map(str, _RATES[kind]))}.")
    if not 1000 <= recipe.sample_rate <= 384000:
        raise UsageError("Give a --sample-rate between 1000 and 384000.")
    for name, kind in recipe.annotations.items():
        if kind not in FORMATS or not name or "/" in name or name.startswith("."):
            raise UsageError(
                f"Cannot make '{printable(name)}:{printable(kind)}'. "
                f"Write FOLDER:FORMAT, with a format out of {', '.join(FORMATS)}."
            )


def synthesize(root: Path, recipe: Recipe, tick: Callable[[int], object] = lambda samples: None) -> None:
    """Write the corpus into a new folder, or finish the same corpus there. Nothing else is overwritten."""
    _check(recipe)
    marker = json.dumps({"version": 1, **msgspec.to_builtins(recipe)}, sort_keys=True).encode()
    root.mkdir(parents=True, exist_ok=True)
    if any(root.iterdir()) and not ((root / _MARKER).is_file() and (root / _MARKER).read_bytes() == marker):
        raise UsageError(f"{printable(root)} holds other files already. Give a new or empty folder.")
    write_atomically(root / _MARKER, marker)
    for name in recipe.annotations:
        (root / name).mkdir(exist_ok=True)
    for number in range(recipe.samples):
        paths = {root / name / f"{number:07d}.{kind}": kind for name, kind in recipe.annotations.items()}
        if not all(path.exists() for path in paths):
            contents = _contents(recipe, number)
            for path, kind in paths.items():
                draft = path.with_name(".draft")
                draft.write_bytes(contents[kind])
                draft.replace(path)
        tick(1)
