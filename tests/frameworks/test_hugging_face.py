"""Trainer and Accelerate, on one process and on two. Each runs hugging_face_rank.py, once for all these tests."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support import GLOO_ON_LOOPBACK, HUGGING_FACE_OFFLINE, SEARCH_PATH, loader_of, wait_for, write_shards

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]
SAMPLES = list(range(101))


class Ranks:
    """The results of a launch."""

    def __init__(self, folder, size):
        self.folder, self.size = folder, size
        self.results = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(size)]

    def values(self, name):
        """Each rank's result, which must have drawn no warning."""
        assert [(each[name].get("refused"), each[name]["warnings"]) for each in self.results] == [
            (None, [])
        ] * self.size
        return [each[name]["value"] for each in self.results]

    def are_refused(self, name, *words):
        return all(word in each[name].get("refused", "") for each in self.results for word in words)

    def are_warned(self, name, words):
        return all([words in warning for warning in each[name]["warnings"]] == [True] for each in self.results)

    def planned(self, epochs=range(3), skipped=0, size=None):
        """Each rank's steps in those epochs, from plain loaders."""
        size, steps = size or self.size, []
        for rank in range(size):
            loader = loader_of(self.folder / "shards", batch_size=8, shuffle=True, rank=rank, world_size=size)
            loader.set_epoch(epochs[0])
            steps.append([y.tolist() for _ in epochs for _, y in loader][skipped:])
        return steps


@pytest.fixture(scope="module", params=[1, 2])
def ranks(request, tmp_path_factory):
    size, folder = request.param, tmp_path_factory.mktemp("ranks")
    write_shards(folder / "shards", rows=(40, 33, 28))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {**os.environ, **GLOO_ON_LOOPBACK, **HUGGING_FACE_OFFLINE, "PYTHONPATH": SEARCH_PATH}
    shared |= {"TENSORGEN_CACHE": str(folder / "cache"), "ACCELERATE_USE_CPU": "1", "OMP_NUM_THREADS": "1"}
    program, processes = [sys.executable, Path(__file__).with_name("hugging_face_rank.py")], []
    with open(folder / "log", "w") as log:
        try:
            for rank in range(size):
                group = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
                group = {name: str(value) for name, value in (group | {"MASTER_PORT": port}).items()}
                environment = shared | group if size > 1 else shared
                processes.append(subprocess.Popen(program, cwd=folder, env=environment, stdout=log, stderr=log))
            wait_for(lambda: None not in (codes := [each.poll() for each in processes]) or any(codes), 200)
            assert not any(process.poll() for process in processes), (folder / "log").read_text()[-5000:]
        finally:
            for process in processes:
                process.kill()
                process.wait()
    return Ranks(folder, size)


def test_trainer_takes_each_ranks_epochs_in_turn(ranks):
    assert ranks.values("train") == ranks.values("accumulate") == ranks.planned()


def test_trainer_resumes_at_the_checkpoints_epoch_and_batch(ranks):
    assert ranks.values("resume 0") == ranks.planned([1, 2])
    assert ranks.values("resume 3") == ranks.values("resume accumulated") == ranks.planned([1, 2], skipped=3)
    assert ranks.values("resume own") == ranks.values("resume 3")
    for name in "resume resized", "resume own resized":
        assert ranks.are_warned(name, "samples will be lost or repeated")
    assert ranks.are_warned("resume wrapped", "resumes in epoch 1, but the loader is at epoch 0")


@pytest.mark.parametrize("name", ["evaluate", "evaluate one by one", "evaluate wrapped", "evaluate alone"])
def test_evaluation_counts_each_sample_once(ranks, name):
    for metrics in ranks.values(name):
        assert sorted(metrics["eval_pairs"]) == [[number, number] for number in SAMPLES]
        assert metrics["eval_loss"] == pytest.approx(50)
    assert ranks.values("evaluate by name") == pytest.approx([50] * ranks.size)
    assert ranks.are_refused("batch metrics", "batch_eval_metrics")


def test_predictions_are_in_order_or_draw_a_warning(ranks):
    assert ranks.values("predict") == [SAMPLES] * ranks.size
    assert ranks.are_warned("predict shuffled", "shuffle=False and world_size=1")


def test_a_plain_trainer_is_refused_with_the_recipe(ranks):
    for name in "plain", "plain by one", "plain collator":
        assert ranks.are_refused(name, "takes each batch for one sample", "subclass of Trainer")
    assert ranks.are_refused("plain workers", "workers would give the whole epoch", "subclass of Trainer")
    if ranks.size == 1:
        assert ranks.values("plain unwrapped") == ranks.planned()
        assert ranks.values("plain resumed") == ranks.planned([1, 2], skipped=3)
    else:
        assert ranks.are_refused("plain unwrapped", "divide that share again", "subclass of Trainer")
        assert ranks.are_warned("train with no rank", "pass rank='auto'")


def test_the_documented_loop_of_accelerate_trains_and_resumes(ranks):
    assert ranks.values("loop") == ranks.planned()
    assert ranks.values("loop resumed") == ranks.planned([1, 2], skipped=5)
    assert ranks.values("skip") == ranks.planned([1], skipped=3)
    assert ranks.are_refused("skip twice", "leave skip_first_batches out")


@pytest.mark.parametrize("dispatch", [None, True, False])
@pytest.mark.parametrize("rank", ["auto", "alone"])
def test_a_prepared_dataloader_gives_whole_epochs_or_is_refused(ranks, dispatch, rank):
    name = f"prepared {dispatch} {rank}"
    if ranks.size > 1 and (rank == "auto" or dispatch is False):
        assert ranks.are_refused(name, "no DataLoader around it", "rank='auto'")
        return
    for epoch, steps_by_rank in enumerate(zip(*ranks.values(name), strict=True), 1):
        taken = [number for step in zip(*steps_by_rank, strict=True) for batch in step for number in batch]
        expected = [number for batch in ranks.planned([epoch], size=1)[0] for number in batch]
        assert taken == expected + expected[: ranks.size - 1]  # Accelerate fills up the last step.


def test_what_a_prepared_dataloader_would_lose_is_named(ranks):
    assert ranks.are_refused("prepared workers", "give the loader num_workers")
    first = ranks.results[0]
    assert ["has read ahead" in warning for warning in first["prepared state"]["warnings"]] == [True]
    uneven = first["uneven dispatch"]
    assert uneven["value"] == 7 if ranks.size == 1 else "lose some" in uneven["refused"]
