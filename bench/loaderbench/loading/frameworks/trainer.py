"""All that we change in the Hugging Face Trainer, which resumes by counting steps and saves no loader's state.

Its count is right only on the same ranks and batches. So we save the state beside it, and refuse any other resume.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wrapt

from loaderbench.errors import DataError
from loaderbench.loading.frameworks.accelerate import save_state, saved_state
from loaderbench.loading.frameworks.base import Hosted, patch

_NAME = "direct_loader"


def _note_loader(
    original: Callable[..., Any], trainer: Any, args: Any, dataloader: Any, *more: Any, **named: Any
) -> Any:
    trainer._direct_loader = dataloader if isinstance(dataloader, Hosted) else None
    return original(trainer, args, dataloader, *more, **named)


def _cut_of(trainer: Any) -> dict[str, Any]:
    """What the Trainer's count of steps stands for."""
    loader = trainer._direct_loader
    return {
        "ranks": loader.world_size,
        "batch_size": loader.batch_size,
        "batch_seconds": loader.batch_seconds,
        "batch_tokens": loader.batch_tokens,
        "gradient_accumulation_steps": trainer.args.gradient_accumulation_steps,
    }


def _save(original: Callable[..., Any], trainer: Any, output_dir: str) -> Any:
    if (loader := getattr(trainer, "_direct_loader", None)) is not None:
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        save_state(trainer.accelerator, loader.state_dict() | {"trainer": _cut_of(trainer)}, Path(output_dir, _NAME))
    return original(trainer, output_dir)


def _load(original: Callable[..., Any], trainer: Any, checkpoint: str | None) -> Any:
    loader = getattr(trainer, "_direct_loader", None)
    if checkpoint and loader is not None and not trainer.args.ignore_data_skip:
        state = saved_state(trainer.accelerator, Path(checkpoint, _NAME))
        loader._framework.lacks_state = state is None
        if state:
            _check_cut(state["trainer"], _cut_of(trainer), checkpoint)
            loader.load_state_dict(state)
    return original(trainer, checkpoint)


def _check_cut(then: dict[str, Any], now: dict[str, Any], checkpoint: str) -> None:
    for name in now:
        if then[name] != now[name]:
            raise DataError(
                f"{checkpoint} was saved with {name}={then[name]}, and this run has {name}={now[name]}. The Trainer "
                "finds its place by counting steps, so it would lose samples. Resume on the same ranks and batches, "
                "or start the epoch afresh with ignore_data_skip=True."
            )


def _patch(module: Any) -> None:
    if hasattr(module.Trainer, "set_initial_training_values"):  # since transformers 4.48
        patch(module.Trainer, "set_initial_training_values", _note_loader)
        patch(module.Trainer, "_save_rng_state", _save)
        patch(module.Trainer, "_load_optimizer_and_scheduler", _load)


@functools.cache
def install() -> None:
    wrapt.register_post_import_hook(_patch, "transformers.trainer")
