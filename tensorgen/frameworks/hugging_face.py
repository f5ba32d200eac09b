"""What Hugging Face's `Trainer` needs beside batches: evaluation that counts each sample once, and a check on resuming.

`Trainer` expects `per_device_eval_batch_size` samples from every process at every step, and has Accelerate's own data
loader cut off the padding. A loader's batches are not padded, so they bring a `gather_function` of their own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from tensorgen.errors import ConfigError
from tensorgen.frameworks.adapter import Adapter
from tensorgen.frameworks.loader_parts import BatchesByNumber
from tensorgen.order.order import Order
from tensorgen.util.callers import frames_in

if TYPE_CHECKING:
    from tensorgen.api.loader import Loader

_TRAINER_MODULE = "transformers.trainer"


def check_resumed_position(batches: Adapter) -> None:
    """Warn if `Trainer` is resuming on these batches elsewhere than it stopped.

    It finds the position by dividing its steps by the epoch's present length, and cannot set the epoch through a plain
    DataLoader.
    """
    loop = next((each.f_locals for each in frames_in(_TRAINER_MODULE) if "epochs_trained" in each.f_locals), {})
    if not loop.get("resume_from_checkpoint") or loop.get("epoch") != loop["epochs_trained"]:
        return
    trainer, dataset = loop["self"], getattr(loop.get("train_dataloader"), "dataset", None)
    trained_on = dataset.batches if isinstance(dataset, BatchesByNumber) else dataset
    if trained_on is not batches or trainer.args.ignore_data_skip:
        return
    epoch, warnings = batches._loader._tracker.cursor.start.epoch, batches._loader._warnings
    stopped, resumed = trainer.state.epoch, epoch + loop.get("steps_trained_in_current_epoch", 0) / len(batches)
    if epoch != loop["epoch"]:
        warnings.once(
            f"Trainer resumes in epoch {loop['epoch']}, but the loader is at epoch {epoch}, so batches will be "
            "repeated or lost. Have get_train_dataloader return to_torch(as_dict=True) with no DataLoader around it. "
            "If this is meant, pass ignore_data_skip=True."
        )
    elif stopped is not None and not math.isclose(stopped, resumed, rel_tol=1e-12):
        warnings.once(
            f"Trainer stopped after {stopped:.3f} epochs, and resumes after {resumed:.3f}, so samples will be lost or "
            "repeated. It goes by its count of steps: resume with the same number of processes, batch_size and "
            "gradient_accumulation_steps. If this is meant, pass ignore_data_skip=True."
        )


def evaluation_loop_over(data_loader: object) -> FrameType | None:
    """The frame of `Trainer`'s evaluation loop, if that is running over this data loader."""
    loops = (frame for frame in frames_in(_TRAINER_MODULE) if frame.f_code.co_name == "evaluation_loop")
    return next((loop for loop in loops if loop.f_locals.get("dataloader") is data_loader), None)


def for_evaluation(batches: Iterator[Any], loader: Loader, loop: FrameType) -> Iterator[Any]:
    """The batches for the evaluation loop that runs in the frame `loop`, each with its own way of gathering."""
    trainer, settings = loop.f_locals["self"], loader._settings
    if trainer.args.batch_eval_metrics:
        raise ConfigError(
            "With batch_eval_metrics, Trainer asks Accelerate which batch is the last, and Accelerate does not know "
            "a loader's. Leave it out. To save memory, pass preprocess_logits_for_metrics."
        )
    if loop.f_locals.get("description") == "Prediction" and (settings.shuffle or settings.world_size > 1):
        loader._warnings.once(
            "Trainer.predict gives rows in the order of the batches, which for this loader is not that of "
            "samples.ids. Make it with shuffle=False and world_size=1."
        )
    count = loader._batch_source.describe()["data"]["samples"]
    order = Order(count, settings.batch_size, rank=settings.rank, world_size=settings.world_size)
    usual = trainer.gather_function
    try:
        for number, batch in enumerate(batches):
            # A rank with fewer samples than batches repeats one, to take as many steps as the others.
            is_repeat = number >= len(order.share)
            trainer.gather_function = _StepGatherer(loop, has_ranks=settings.world_size > 1, is_repeat=is_repeat)
            yield batch
    finally:
        trainer.gather_function = usual


class _StepGatherer:
    """A `gather_function` for one step's loss, predictions and labels, in batches of any size.

    Without ranks every process has the whole batch, so there is nothing to gather. A repeated batch adds no rows.
    """

    def __init__(self, loop: FrameType, *, has_ranks: bool, is_repeat: bool) -> None:
        self._loop = loop
        self._has_ranks = has_ranks
        self._is_repeat = is_repeat
        self._is_first_call = True

    def __call__(self, values: Any) -> Any:
        from accelerate.utils import recursively_apply

        step = self._loop.f_locals
        if self._is_first_call and step.get("losses") is not None and step.get("observed_batch_size"):
            # The loss comes first. It is repeated so that the mean of all steps' weighs each by its samples.
            values = values[:1].repeat(step["observed_batch_size"])
        self._is_first_call = False
        return recursively_apply(_rows_of_all_ranks, values, self._is_repeat) if self._has_ranks else values


def _rows_of_all_ranks(tensor: Any, is_repeat: bool) -> Any:
    from accelerate.utils import gather, pad_across_processes

    tensor = torch.atleast_1d(tensor)
    counts = gather(torch.tensor([0 if is_repeat else len(tensor)], device=tensor.device)).tolist()
    parts = gather(pad_across_processes(tensor, dim=0).to(tensor.dtype)).chunk(len(counts))
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])
