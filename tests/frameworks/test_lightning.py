"""Resuming through Lightning with other sizes: in this process, and in real ones on gloo."""

import json
from pathlib import Path

import pytest

from support import GLOO_ON_LOOPBACK, documented, labels, loader_of, run_script, write_shards
from tensorgen.testing import to_numpy

pytestmark = pytest.mark.filterwarnings("ignore")


def fit(data, *, save_at=None, resume=None, epochs=2, **options):
    """What this process trained on, step by step, and after how many steps it validated and stepped its scheduler."""
    import lightning
    import torch

    record = {"steps": [], "validated": [], "scheduled": []}

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            record["steps"].append((self.current_epoch, labels([to_numpy(batch)])))
            return self.weight * float(batch[0].mean())

        def on_train_batch_end(self, *_):
            if save_at == len(record["steps"]):
                self.trainer.save_checkpoint("saved.ckpt")

        def validation_step(self, batch, batch_idx):
            if not batch_idx:
                record["validated"].append(len(record["steps"]))
                if save_at == "validation" and len(record["validated"]) == 1:
                    self.save_after_validation = True

        def on_validation_end(self):
            if self.__dict__.pop("save_after_validation", False):
                self.trainer.save_checkpoint("saved.ckpt")

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

        def lr_scheduler_step(self, scheduler, metric):
            record["scheduled"].append(len(record["steps"]))

    off = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, num_sanity_val_steps=0, **off, **options)
    trainer.fit(Module(), data, ckpt_path=resume)
    return record


def data_of(**arguments):
    """The documented data module, on one set of shards, shuffled, and with other arguments for its loaders."""
    names = documented("how-to/multi-gpu.md", "Lightning")
    names["Loader"] = lambda _, *fields, **given: loader_of("shards", *fields, **{"shuffle": True} | given | arguments)
    return names["Data"]()


def samples_in(epoch, steps):
    return [number for its_epoch, numbers in steps if its_epoch == epoch for number in numbers]


def assert_ends_both_epochs(record, length):
    steps = len(record["steps"])
    assert record["validated"] == record["scheduled"] == [steps - length, steps]


@pytest.mark.parametrize("batch_size", [3, 8, 20])
@pytest.mark.parametrize(
    ("save_at", "options"), [(1, {}), (9, {}), (13, {}), ("validation", {"val_check_interval": 0.5})]
)
def test_another_batch_size_goes_on_with_what_is_left(shards, monkeypatch, batch_size, save_at, options):
    monkeypatch.chdir(shards[0].parent.parent)
    first = fit(data_of(), save_at=save_at, epochs=1, **options)
    saved = first["validated"][0] if save_at == "validation" else save_at
    resumed = fit(data_of(batch_size=batch_size), resume="saved.ckpt")
    assert sorted(samples_in(0, first["steps"][:saved] + resumed["steps"])) == list(range(100))
    plain = loader_of(shards, shuffle=True, batch_size=batch_size)
    plain.set_epoch(1)
    assert samples_in(1, resumed["steps"]) == labels(plain)
    if saved < 13:
        assert_ends_both_epochs(resumed, len(plain))


def test_a_rest_that_is_too_little_for_a_batch_ends_the_epoch(shards, monkeypatch):
    monkeypatch.chdir(shards[0].parent.parent)
    fit(data_of(drop_last=True), save_at=11, epochs=1)
    resumed = fit(data_of(drop_last=True, batch_size=20), resume="saved.ckpt")
    assert [(epoch, len(numbers)) for epoch, numbers in resumed["steps"]] == [(1, 20)] * 5


@pytest.mark.parametrize("batch_size", [3, 20])
def test_a_loader_of_arrays_goes_on_with_what_is_left_too(shards, monkeypatch, caplog, batch_size):
    monkeypatch.chdir(shards[0].parent.parent)
    first = fit(loader_of(shards, shuffle=True, batch_size=8), save_at=4, epochs=1)
    resumed = fit(loader_of(shards, shuffle=True, batch_size=batch_size), resume="saved.ckpt")
    assert sorted(samples_in(0, first["steps"][:4] + resumed["steps"])) == list(range(100))
    assert "Lightning is at" not in caplog.text


def test_a_state_may_be_loaded_in_train_dataloader(shards, monkeypatch):
    monkeypatch.chdir(shards[0].parent.parent)
    data = data_of()
    batches = data.train_dataloader()
    state = loader_of(shards, shuffle=True, batch_size=20).state_dict() | {"batch": 3}
    data.train_dataloader = lambda: batches.load_state_dict(state) or batches
    assert len(samples_in(0, fit(data, epochs=1)["steps"])) == 40


@pytest.mark.parametrize(("save_at", "position"), [(4, "batch 4 of epoch 0"), (15, "batch 2 of epoch 1")])
def test_a_loader_that_lightning_cannot_move_warns_on_resuming(shards, monkeypatch, caplog, save_at, position):
    from torch.utils.data import DataLoader

    def wrapped(loader):
        return DataLoader(loader.to_torch("cpu"), batch_size=None)

    monkeypatch.chdir(shards[0].parent.parent)
    fit(data_of(), save_at=save_at)
    fit(data_of(), resume="saved.ckpt", reload_dataloaders_every_n_epochs=1, epochs=3)
    fit(wrapped(loader_of(shards, batch_size=8)), save_at=save_at)
    confirmed = loader_of(shards, batch_size=8)
    confirmed.set_epoch(0)
    fit(wrapped(confirmed), resume="saved.ckpt")
    assert "Lightning is at" not in caplog.text
    fit(wrapped(loader_of(shards, batch_size=8)), resume="saved.ckpt")
    assert caplog.text.count("Lightning is at") == caplog.text.count(position) == 1


def launched(folder, devices, **options):
    """Each rank's record, from processes that Lightning starts itself."""
    program = f"""
        import json, os, pathlib, sys
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        from test_lightning import data_of, fit
        record = fit(data_of(), devices={devices}, strategy="ddp", **{options})
        pathlib.Path(f"rank{{os.environ['LOCAL_RANK']}}.json").write_text(json.dumps(record))
        import torch.distributed
        torch.distributed.barrier()
        """
    run_script(folder, program, GLOO_ON_LOOPBACK)
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(devices)]


@pytest.mark.slow
@pytest.mark.timeout(240)
def test_from_two_processes_to_one_and_to_three(tmp_path, monkeypatch):
    write_shards(tmp_path / "shards", rows=(90, 60, 37))
    monkeypatch.chdir(tmp_path)
    before = [step for record in launched(tmp_path, 2, save_at=5, epochs=1) for step in record["steps"][:5]]
    resume = {"resume": "saved.ckpt"}
    for records, rest, length in ([fit(data_of(), **resume)], 14, 24), (launched(tmp_path, 3, **resume), 5, 8):
        after = [step for record in records for step in record["steps"]]
        assert sorted(samples_in(0, before + after)) == sorted(samples_in(1, after)) == list(range(187))
        for record in records:
            assert len(record["steps"]) == rest + length
            assert_ends_both_epochs(record, length)
