"""A loader in a process group: the warning for a missing rank, and each rank's share of its node. All are simulated."""

import os
import sys
from types import SimpleNamespace as Fake

import pytest

from support import as_bytes, loader_of
from tensorgen import ConfigError, Loader
from tensorgen.settings import worker_count
from tensorgen.util.process_group import process_group, ranks_on_node
from tensorgen_workers import resources

TORCHRUN = {"RANK": "1", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}
SRUN = {"SLURM_STEP_NUM_TASKS": "11", "SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}


@pytest.fixture
def launch(monkeypatch):
    """A function that sets a launcher's variables, and the size of the group that a framework has formed."""

    def launch(variables=(), torch=None, jax=None, gpus=0):
        for name, value in dict(variables).items():
            monkeypatch.setenv(name, value)
        distributed = Fake(is_available=lambda: True, is_initialized=lambda: bool(torch), get_world_size=lambda: torch)
        distributed.get_rank = lambda: torch - 1
        monkeypatch.setitem(sys.modules, "torch.distributed", distributed)
        monkeypatch.setitem(sys.modules, "torch.cuda", Fake(device_count=lambda: gpus))
        state = Fake(num_processes=jax or 1, process_id=1, coordinator_address=os.environ.get("MASTER_ADDR"))
        monkeypatch.setitem(sys.modules, "jax._src.distributed", Fake(global_state=state))

    return launch


@pytest.mark.parametrize(
    ("variables", "formed", "size", "on_node"),
    [
        ({}, {}, 1, 1),
        ({"WORLD_SIZE": "many", "RANK": "0"}, {}, 1, 1),
        (TORCHRUN, {}, 8, 4),
        (TORCHRUN | SRUN, {"torch": 8}, 8, 4),
        (TORCHRUN, {"torch": 1}, 1, 4),
        ({"OMPI_COMM_WORLD_SIZE": "6", "OMPI_COMM_WORLD_LOCAL_SIZE": "3"}, {}, 6, 3),
        (SRUN | {"SLURM_NODEID": "1"}, {}, 11, 4),
        (SRUN | {"SLURM_NODEID": "2"}, {"jax": 11}, 11, 3),
        (SRUN | {"LOCAL_WORLD_SIZE": "2"}, {}, 11, 2),
        (SRUN | {"SLURM_PTY_PORT": "1"}, {}, 1, 1),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_TASKS_PER_NODE": "4"}, {}, 1, 1),
        ({"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}, {"torch": 8, "gpus": 4}, 8, 4),
        ({"LOCAL_RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}, {}, 2, 2),
        ({}, {"torch": 2}, 2, 2),
        ({"MASTER_ADDR": "node7"}, {"torch": 16}, 16, 1),
        ({"MASTER_ADDR": "localhost:1234"}, {"jax": 2}, 2, 2),
    ],
)
def test_the_group_that_a_launcher_or_a_framework_shows(launch, variables, formed, size, on_node):
    launch(variables, **formed)
    assert (process_group().size, ranks_on_node()) == (size, on_node)


@pytest.mark.parametrize(
    ("given", "cure"),
    [
        ({}, "rank='auto' and one seed. If each is meant to have all the samples, pass world_size=1"),
        ({"rank": 0}, "pass world_size=1"),
        ({"world_size": 2}, "Pass each its own rank"),
        ({"world_size": 1}, None),
        ({"rank": 0, "world_size": 1}, None),
        ({"rank": 0, "world_size": 2}, None),
    ],
)
def test_a_loader_with_no_rank_warns_once_and_keeps_its_batches(shards, launch, caplog, given, cure):
    alone = loader_of(shards, shuffle=True, **given)
    expected = [as_bytes(alone) for _ in range(2)]
    assert not caplog.messages
    launch(torch=2)
    loader = loader_of(shards, shuffle=True, **given)
    assert [as_bytes(loader) for _ in range(2)] == expected
    assert [cure in message for message in caplog.messages] == ([True] if cure else [])


def test_a_group_that_is_formed_after_the_loader_is_noticed(shards, launch, caplog):
    loader = loader_of(shards)
    launch(jax=4)
    list(loader)
    assert ["one of 4, by jax.distributed" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(("training", "warnings"), [({}, 1), ({"rank": 1, "world_size": 2}, 0)])
def test_of_three_loaders_only_the_training_one_warns(shards, launch, caplog, training, warnings):
    launch(torch=2)
    Loader.train_valid_test(shards, training=training, seed=0, num_workers=0)
    assert len(caplog.messages) == warnings


@pytest.mark.parametrize(
    ("variables", "formed", "rank", "world_size"),
    [
        ({}, {}, 0, 1),
        (TORCHRUN, {}, 1, 8),
        (TORCHRUN, {"torch": 4}, 3, 4),
        (TORCHRUN | SRUN | {"SLURM_PROCID": "0"}, {}, 1, 8),
        ({}, {"jax": 3}, 1, 3),
        (SRUN | {"SLURM_PROCID": "9"}, {}, 9, 11),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, {}, 0, 1),
        ({"OMPI_COMM_WORLD_SIZE": "6", "OMPI_COMM_WORLD_LOCAL_SIZE": "3", "OMPI_COMM_WORLD_RANK": "4"}, {}, 4, 6),
        ({"LOCAL_RANK": "1", "NODE_RANK": "0", "WORLD_SIZE": "4"}, {}, 1, 4),
        (SRUN | {"SLURM_PROCID": "9", "LOCAL_WORLD_SIZE": "1"}, {}, 9, 11),
        (SRUN | {"SLURM_PROCID": "9", "LOCAL_RANK": "1", "WORLD_SIZE": "11"}, {}, 9, 11),
        ({"PMI_SIZE": "6", "MPI_LOCALNRANKS": "3", "PMI_RANK": "4", "LOCAL_WORLD_SIZE": "2"}, {}, 4, 6),
    ],
)
def test_an_automatic_rank_takes_the_groups_share(shards, launch, caplog, variables, formed, rank, world_size):
    expected = as_bytes(loader_of(shards, shuffle=True, rank=rank, world_size=world_size))
    launch(variables, **formed)
    assert as_bytes(loader_of(shards, shuffle=True, rank="auto")) == expected
    assert as_bytes(loader_of(shards, shuffle=True, rank="auto", world_size=world_size)) == expected
    assert not caplog.messages


def test_processes_that_hold_parts_of_one_keras_model_take_the_same_share(shards, launch, monkeypatch):
    expected = as_bytes(loader_of(shards, rank=0, world_size=2))
    launch(jax=4)
    too_early = loader_of(shards, rank="auto")
    distribution = Fake(num_processes=4, num_data_shards=2, data_shard_id=0)
    monkeypatch.setitem(sys.modules, "keras", Fake(distribution=Fake(distribution=lambda: distribution)))
    assert as_bytes(loader_of(shards, rank="auto")) == expected
    with pytest.raises(ConfigError, match=r"by keras\.distribution this process is now rank 0 of 2"):
        list(too_early)


def test_an_automatic_rank_must_agree_with_a_group_that_is_formed_later(shards, launch):
    alone = loader_of(shards, rank="auto")
    launch({"RANK": "1", "WORLD_SIZE": "2"})
    launched = loader_of(shards, rank="auto")
    launch(torch=2)
    assert len(list(launched)) == 2
    with pytest.raises(ConfigError, match=r"found rank 0 of 1 .* now rank 1 of 2\. Make the loader once"):
        list(alone)


@pytest.mark.parametrize(
    ("variables", "given", "message"),
    [
        (TORCHRUN, {"seed": None}, "There are 8 ranks and no seed"),
        (TORCHRUN, {"world_size": 2}, "finds a world_size of 8, by WORLD_SIZE, but world_size=2"),
        ({"LOCAL_RANK": "1", "NODE_RANK": "1", "WORLD_SIZE": "4"}, {}, "not which of them this is"),
        ({}, {"rank": "automatic"}, "rank must be 'auto' or a whole number"),
    ],
)
def test_an_automatic_rank_that_cannot_be_right_is_refused(shards, launch, variables, given, message):
    launch(variables)
    with pytest.raises(ConfigError, match=message):
        loader_of(shards, **{"rank": "auto"} | given)


def test_three_loaders_share_an_automatic_rank(shards, launch):
    launch(torch=2)
    loaders = Loader.train_valid_test(shards, rank="auto", seed=0, batch_size=1, num_workers=0)
    assert list(map(len, loaders)) == [35, 10, 5]


@pytest.mark.parametrize(
    ("own", "launchers", "variables", "workers"),
    [
        (16, 16, {}, 16),
        (16, 16, TORCHRUN, 4),
        (2, 2, TORCHRUN, 1),
        (4, 16, TORCHRUN, 4),
        (24, 128, SRUN | {"SLURM_CPUS_ON_NODE": "24"}, 6),
    ],
)
def test_automatic_workers_are_a_ranks_share_of_the_cores(launch, monkeypatch, own, launchers, variables, workers):
    launch(variables)
    monkeypatch.setattr(resources, "_control_groups", lambda controller: [])
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(launchers if pid else own), raising=False)
    assert (worker_count("auto"), worker_count(3)) == (workers, 3)


def test_the_memory_check_counts_the_nodes_ranks_unless_the_loader_stands_alone(shards, launch, monkeypatch):
    monkeypatch.setattr("tensorgen.plan.plan.usable_memory", lambda: 8000)
    shared = {"batch_size": 32, "rank": 1, "world_size": 2}
    assert len(loader_of(shards, **shared)) == 2
    launch(TORCHRUN)
    with pytest.raises(ConfigError, match=r"A batch of 32 .* other ranks \(4 in all; .* pass world_size=1"):
        loader_of(shards, **shared)
    assert len(loader_of(shards, batch_size=32, world_size=1)) == 4
