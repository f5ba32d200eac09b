"""What each process of test_hugging_face.py runs. It saves, as JSON, what came of each way of using a loader."""

import json
import logging
import os
from pathlib import Path
from unittest import mock

import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

from support import documented, loader_of
from tensorgen import ConfigError

RESULTS, WARNINGS = {}, []
LoaderTrainer = documented("how-to/multi-gpu.md", "Hugging Face's Trainer")["LoaderTrainer"]


class Recorder(torch.nn.Module):
    """A model that notes the samples of each training step. Its loss is the mean of their numbers."""

    def __init__(self):
        super().__init__()
        self.weight, self.steps = torch.nn.Parameter(torch.zeros(1)), []

    def forward(self, x, labels):
        if self.training:
            self.steps.append(labels.tolist())
        return {"loss": labels.float().mean() + 0 * self.weight.sum(), "logits": x[:, 0, :1] / 24}


def batches_of(**arguments):
    arguments = {"batch_size": 8, "shuffle": True} | arguments
    return loader_of("shards", {"x": "x"}, {"labels": "y"}, **arguments).to_torch("cpu", as_dict=True)


def note(name, function, *arguments, **options):
    WARNINGS.clear()
    try:
        RESULTS[name] = {"value": function(*arguments, **options)}
    except ConfigError as error:
        RESULTS[name] = {"refused": str(error)}
    RESULTS[name]["warnings"] = list(WARNINGS)


def trainer_of(kind=LoaderTrainer, given=(), **arguments):
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "dataloader_pin_memory": False}
    arguments = quiet | {"output_dir": "trainer", "num_train_epochs": 3, "save_strategy": "no"} | arguments
    return kind(Recorder(), transformers.TrainingArguments(**arguments), **dict(given))


def train(loader, kind=LoaderTrainer, resume=None, collator=None, **arguments):
    trainer = trainer_of(kind, {"train_dataset": batches_of(**loader), "data_collator": collator}, **arguments)
    trainer.train(resume_from_checkpoint=resume)
    trainer.accelerator.wait_for_everyone()
    return trainer.model.steps


def resume_without_train_dataset(loader, checkpoint, *, wrapped=False):
    trainer, batches = trainer_of(), batches_of(**loader)
    trainer.get_train_dataloader = lambda: DataLoader(batches, batch_size=None) if wrapped else batches
    trainer.train(resume_from_checkpoint=checkpoint)
    return trainer.model.steps


def evaluate(loader, *, wrapped=False, **arguments):
    def metrics(result, compute_result=True):
        return {"pairs": list(zip(result.predictions[:, 0].round().tolist(), result.label_ids.tolist(), strict=True))}

    batches = batches_of(shuffle=False, **loader)
    given = {"eval_dataset": DataLoader(batches, batch_size=None) if wrapped else batches, "compute_metrics": metrics}
    return trainer_of(given=given, **arguments).evaluate()


def evaluate_by_name(loader):
    return trainer_of(given={"eval_dataset": {"named": batches_of(**loader)}}).evaluate()["eval_named_loss"]


def predict(loader):
    return trainer_of().predict(batches_of(**loader)).predictions[:, 0].round().tolist()


def documented_loop(resume=None):
    names, model = documented("how-to/multi-gpu.md", "Accelerate"), Recorder()
    names["Loader"] = lambda *fields, **given: loader_of(*fields, shuffle=True, **given)
    names["train"](model, torch.optim.SGD(model.parameters(), 0.1), 3, resume)
    Accelerator().wait_for_everyone()
    return model.steps


def skipped(count, loaded=0):
    batches = batches_of(rank="auto")
    batches.load_state_dict(batches.state_dict() | {"epoch": 1, "batch": loaded})
    return [batch["labels"].tolist() for batch in Accelerator().skip_first_batches(batches, count)]


def prepared(loader, dispatch=None, *, saves=False, **arguments):
    """Epochs 1 and 2, through a DataLoader that Accelerate has prepared."""
    configuration = DataLoaderConfiguration(dispatch_batches=dispatch)
    batches = batches_of(**loader)
    batches.set_epoch(1)
    outer = Accelerator(dataloader_config=configuration).prepare(
        DataLoader(batches, **{"batch_size": None} | arguments)
    )
    epochs = [[], []]
    for epoch in epochs:
        for batch in outer:
            epoch.append(batch["labels"].tolist())
            if saves:
                batches.state_dict()
    return epochs


def first_step_of_uneven_dispatch():
    """Batches of 7, each to be cut up among the processes. This process reads for all, and nothing is sent."""
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(split_batches=True))
    outer = accelerator.prepare(DataLoader(batches_of(world_size=1, batch_size=7), collate_fn=unwrap))
    with mock.patch.multiple(
        "accelerate.data_loader", broadcast=lambda batch, **_: batch, broadcast_object_list=lambda info: info
    ):
        return len(next(iter(outer))["labels"])


def unwrap(batches):
    return batches[0]


def main():
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: WARNINGS.append(record.getMessage())
    logging.getLogger("tensorgen").addHandler(handler)
    auto, alone, plain = {"rank": "auto"}, {"world_size": 1}, transformers.Trainer
    saving = {"save_strategy": "steps", "save_steps": 1, "dataloader_num_workers": 2}
    note("train", train, auto, **saving)
    length = len(batches_of(**auto))
    for step in length, length + 3:
        note(f"resume {step - length}", train, auto, resume=f"trainer/checkpoint-{step}")
    note("resume resized", train, auto | {"batch_size": 4}, resume=f"trainer/checkpoint-{length + 3}")
    checkpoint = f"trainer/checkpoint-{length + 3}"
    note("resume own", resume_without_train_dataset, auto, checkpoint)
    note("resume own resized", resume_without_train_dataset, auto | {"batch_size": 4}, checkpoint)
    note("resume wrapped", resume_without_train_dataset, auto, checkpoint, wrapped=True)
    accumulating = {"gradient_accumulation_steps": 3, "output_dir": "accumulated"}
    note("accumulate", train, auto, **saving, **accumulating)
    note("resume accumulated", train, auto, resume=f"accumulated/checkpoint-{-(-length // 3) + 1}", **accumulating)
    note("train with no rank", train, {}, num_train_epochs=1)
    note("evaluate", evaluate, auto, per_device_eval_batch_size=5)
    note("evaluate one by one", evaluate, auto | {"batch_size": 1})
    note("evaluate wrapped", evaluate, auto, wrapped=True)
    note("evaluate alone", evaluate, alone)
    note("evaluate by name", evaluate_by_name, auto)
    note("batch metrics", evaluate, auto, batch_eval_metrics=True)
    note("predict", predict, alone | {"shuffle": False})
    note("predict shuffled", predict, alone)
    note("plain", train, alone, plain)
    note("plain by one", train, alone, plain, per_device_train_batch_size=1)
    note("plain collator", train, alone, plain, collator=unwrap)
    note("plain workers", train, alone, plain, dataloader_num_workers=1)
    note("plain unwrapped", train, auto, plain, collator=unwrap, per_device_train_batch_size=1)
    if Accelerator().num_processes == 1:
        note("plain resumed", train, alone, plain, checkpoint, unwrap, per_device_train_batch_size=1)
    note("loop", documented_loop)
    note("loop resumed", documented_loop, "checkpoints/1-5")
    note("skip", skipped, 3)
    note("skip twice", skipped, 3, loaded=2)
    for dispatch in None, True, False:
        note(f"prepared {dispatch} auto", prepared, auto, dispatch)
        note(f"prepared {dispatch} alone", prepared, alone, dispatch)
    note("prepared workers", prepared, alone, num_workers=1)
    note("prepared state", prepared, alone, saves=True)
    if Accelerator().is_main_process:
        note("uneven dispatch", first_step_of_uneven_dispatch)
    Path(f"rank{os.environ.get('RANK', 0)}.json").write_text(json.dumps(RESULTS))


if __name__ == "__main__":
    main()
