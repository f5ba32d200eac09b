"""to_torch, to_jax and to_tf, on each device that there is, and on simulated ones."""

import gc
from types import SimpleNamespace as Fake

import numpy as np
import pytest

from support import STORAGES, damage_chunk, labels, loader_of, run_script, write, write_shards
from tensorgen import ConfigError, DataError, DeviceError, Field, get_device
from tensorgen.testing import assert_batches_equal, simulated_gpus, to_numpy

METHODS = {"torch": "to_torch", "jax": "to_jax", "tensorflow": "to_tf"}
SHUFFLED = {"shuffle": True, "batch_size": 16}
DIVIDES_ALL = {"is_fully_addressable": True, "shard_shape": lambda shape: shape}


FRAMEWORKS = [pytest.param(name, marks=pytest.mark.tensorgen_framework(name)) for name in METHODS]


@pytest.fixture(params=FRAMEWORKS)
def adapt(request, tensorgen_device):
    return lambda loader: getattr(loader, METHODS[request.param])(tensorgen_device)


def kind_of(tensor):
    place = str(tensor.device.platform if hasattr(tensor.device, "platform") else tensor.device).lower()
    return "cpu" if "cpu" in place else "gpu"


def test_each_pass_is_the_next_epoch_on_the_device_and_batches_stay_intact(shards, adapt, tensorgen_device):
    fields = {"a": "x", "b": ["y", Field("y", dtype="uint8")]}, "y"
    with loader_of(shards, *fields, num_workers=2, **SHUFFLED) as loader:
        batches = adapt(loader)
        held = [list(batches) for _ in range(20)]
        assert (len(batches), loader.stats.epoch, loader.stats.samples) == (7, 19, 100)
    plain = loader_of(shards, *fields, **SHUFFLED)
    assert_batches_equal(held, [list(plain) for _ in range(20)])
    assert kind_of(held[0][0][1]) == tensorgen_device.kind
    assert to_numpy(held[0][0])[0]["b"][1].dtype == "u1"


def test_a_state_counts_only_what_was_received_and_resumes(shards, adapt):
    plain = loader_of(shards, **SHUFFLED)
    expected = [(batch, plain.state_dict()) for _ in range(2) for batch in plain]
    loader = loader_of(shards, **SHUFFLED)
    batches = adapt(loader)
    assert [loader.state_dict() for _ in range(2) for _ in batches] == [state for _, state in expected]
    loader.load_state_dict(expected[2][1])
    assert_batches_equal([*batches, *batches], [batch for batch, _ in expected[3:]])


def test_an_error_comes_as_itself_after_the_batches_before_it(tmp_path, adapt):
    paths = write_shards(tmp_path, **STORAGES["row chunks"])
    damage_chunk(paths[0], "x", (25, 0, 0))
    received = []
    with pytest.raises(DataError, match="'s0:25'"):
        received.extend(adapt(loader_of(paths, batch_size=10)))
    assert labels(to_numpy(received)) == list(range(20))


def test_shapes_may_vary_and_transforms_change_them(tmp_path, adapt):
    for number, length in enumerate([2] * 20 + [5, 3]):
        write(tmp_path / f"{number}.h5", x=np.ones(length, "f4"))
    x = Field("x", shape=(None,))
    for arguments in {}, {"transform": lambda sample, rng: (sample[0], {"sum": sample[0][0].sum()})}:
        loaders = [loader_of(tmp_path, [x, x.mask()], layout="files", batch_size=2, **arguments) for _ in range(2)]
        assert_batches_equal(list(adapt(loaders[0])), list(loaders[1]))


@pytest.mark.parametrize("adapt", FRAMEWORKS[::2], indirect=True)
def test_no_precision_is_lost(tmp_path, adapt):
    path = write(tmp_path / "a.h5", x=[1 + 1e-12], large=[2**31], text=np.array([b"a"]))
    for names in ["x", "large"], ["text"]:
        (batch,) = adapt(loader_of(path, names))
        assert_batches_equal(batch, loader_of(path, names).batch(0), check_dtype=True)


@pytest.mark.tensorgen_framework("jax")
def test_jax_narrows_only_what_fits(tmp_path, tensorgen_device):
    import jax

    path = write(tmp_path / "a.h5", x=[1 + 1e-12], small=[-(2**31)], large=[2**31])
    with pytest.raises(ConfigError, match="'x' is float64, which JAX without x64 would round"):
        loader_of(path, "x").to_jax(tensorgen_device)
    with pytest.raises(ConfigError, match=r"batch\[1\] is float64"):
        list(loader_of(path, "small", transform=lambda s, rng: (s[0], 0.1)).to_jax(tensorgen_device))
    with pytest.raises(DataError, match="'large' holds 2147483648"):
        list(loader_of(path, "large").to_jax(tensorgen_device))
    assert to_numpy(list(loader_of(path, "small").to_jax(tensorgen_device)))[0][0].tolist() == [-(2**31)]
    with jax.enable_x64():
        (batch,) = loader_of(path, "x", "large").to_jax(tensorgen_device)
        assert_batches_equal(batch, (np.array([1 + 1e-12]), np.array([2**31])), check_dtype=True)


def test_what_a_framework_cannot_hold_or_reach_is_refused(tmp_path, shards):
    records = write(tmp_path / "a.h5", x=np.zeros(2, "i4,f4"))
    for method in METHODS.values():
        with pytest.raises(ConfigError, match="cannot hold"):
            getattr(loader_of(records), method)("cpu")
        with simulated_gpus(0), pytest.raises(DeviceError, match="no driver"):
            getattr(loader_of(shards), method)("gpu")
    with simulated_gpus(1, "metal"), pytest.raises(ConfigError, match="float64, which PyTorch cannot hold on Metal"):
        loader_of(shards, Field("x", dtype="float64")).to_torch()


def test_a_dataset_has_its_signature_and_refuses_a_position_that_it_cannot_know(shards):
    loader = loader_of(shards, batch_size=16, drop_last=True)
    dataset = loader.to_tf("cpu")
    assert [(spec.shape.as_list(), spec.dtype.name) for spec in dataset.element_spec] == [
        ([16, 4, 6], "float32"),
        ([16], "int64"),
    ]
    assert loader_of(shards).to_tf("cpu").element_spec[1].shape.as_list() == [None]
    assert (len(list(dataset.take(2).as_numpy_iterator())), loader.state_dict()["batch"]) == (2, 2)
    next(iter(dataset.prefetch(1)))
    with pytest.raises(ConfigError, match="fetches batches ahead"):
        loader.state_dict()
    assert len(list(dataset.prefetch(1))) == 6
    assert (loader.state_dict()["epoch"], loader.state_dict()["batch"]) == (3, 0)


def test_a_shape_that_the_signature_did_not_foresee_is_named(shards):
    loader = loader_of(shards, batch_size=1, transform=lambda s, rng: (np.ones(2 + (s[1] > 15)), s[1]))
    with pytest.raises(DataError, match=r"'x' has shape \(1, 3\), but the dataset's signature has \(None, 2\)"):
        list(loader.to_tf("cpu"))


def test_a_dataloaders_workers_are_refused(shards, monkeypatch):
    monkeypatch.setattr("torch.utils.data.get_worker_info", lambda: Fake(id=0))
    with pytest.raises(ConfigError, match="no DataLoader around it"):
        iter(loader_of(shards).to_torch("cpu"))


def test_as_dict_joins_the_keys_of_inputs_outputs_and_weights(shards):
    fields = {"inputs": {"x": "x"}, "outputs": {"labels": "y"}, "sample_weight": {"weight": "y"}}
    expected = [x | y | weight for x, y, weight in loader_of(shards, **fields)]
    assert_batches_equal(list(loader_of(shards, **fields).to_torch("cpu", as_dict=True)), expected)
    with pytest.raises(ConfigError, match="but outputs is not a dict"):
        loader_of(shards, {"x": "x"}, "y").to_torch("cpu", as_dict=True)
    with pytest.raises(ConfigError, match="outputs has the key 'x' again"):
        loader_of(shards, {"x": "x"}, {"x": "y"}).to_torch("cpu", as_dict=True)
    named = loader_of(shards, transform=lambda sample, rng: ({"x": sample[0]}, {"labels": sample[1]}))
    assert list(next(iter(named.to_torch("cpu", as_dict=True)))) == ["x", "labels"]


@pytest.mark.parametrize("adapt", FRAMEWORKS[:2], indirect=True)
def test_set_epoch_chooses_the_epoch_and_keeps_a_state_that_is_in_it(shards, adapt):
    plain, batches = loader_of(shards, **SHUFFLED), adapt(loader_of(shards, **SHUFFLED))
    plain.set_epoch(3)
    expected = [(batch, plain.state_dict()) for batch in plain]
    for skipped in 0, 0, 2:
        if skipped:
            batches.load_state_dict(expected[skipped - 1][1])
        batches.set_epoch(3)
        assert_batches_equal(list(batches), [batch for batch, _ in expected[skipped:]])


def test_a_dataloader_that_batches_again_draws_a_warning(shards, caplog):
    from torch.utils.data import DataLoader

    for sound in {"batch_size": None}, {"collate_fn": lambda batches: batches[0]}:
        assert labels(to_numpy(list(DataLoader(loader_of(shards).to_torch("cpu"), **sound)))) == list(range(100))
    assert not caplog.messages
    assert next(iter(DataLoader(loader_of(shards).to_torch("cpu"))))[1].shape == (1, 32)
    assert ["batches them again" in message for message in caplog.messages] == [True]


def test_a_slot_is_held_while_a_simulated_slow_copy_reads_it(shards, monkeypatch):
    import ctypes

    import jax

    def put(values, sharding):  # It keeps only the address, and reads when it is waited for.
        return Fake(address=values.ctypes.data, like=np.empty_like(values))

    def finish(batch):
        gc.collect(0)
        return [np.frombuffer(ctypes.string_at(each.address, each.like.nbytes), each.like.dtype) for each in batch]

    monkeypatch.setattr(jax, "device_put", put)
    monkeypatch.setattr(jax, "block_until_ready", finish)
    path = write(shards[0].parent / "y.h5", y=np.arange(400, dtype="i4"))
    with loader_of(path, batch_size=2, num_workers=2, batch_transform=lambda batch, rng: batch) as loader:
        assert np.concatenate([y for (y,) in loader.to_jax("cpu")]).tolist() == list(range(400))


def test_batches_go_to_a_simulated_tpu(shards, monkeypatch):
    import jax

    cpus = jax.local_devices(backend="cpu")
    client = Fake(local_devices=lambda: tpus)
    tpus = [Fake(platform="tpu", device_kind="TPU v5", id=number, client=client) for number in range(2)]
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: cpus if backend == "cpu" else tpus)
    monkeypatch.setattr(jax.sharding, "SingleDeviceSharding", lambda device: Fake(on=device, **DIVIDES_ALL))
    monkeypatch.setattr(jax, "device_put", lambda values, sharding: [sharding.on])
    monkeypatch.setattr(jax, "block_until_ready", lambda batch: batch)
    for device, expected in ("auto", tpus[0]), ("tpu", tpus[0]), ("tpu:1", tpus[1]), (tpus[1],) * 2, ("cpu", cpus[0]):
        assert next(iter(loader_of(shards).to_jax(device))) == ([expected], [expected])


def test_jax_on_simulated_devices_and_with_a_sharding(shards, tmp_path):
    out, _ = run_script(
        tmp_path,
        """
        import jax, pytest, support, tensorgen
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        from tensorgen.testing import to_numpy
        cpus = jax.devices("cpu")
        for device in "cpu:3", cpus[3]:
            assert next(iter(support.loader_of("shards").to_jax(device)))[0].devices() == {cpus[3]}
        sharding = NamedSharding(Mesh(cpus, ("data",)), PartitionSpec("data"))
        batches = list(support.loader_of("shards", batch_size=8).to_jax(sharding))
        assert support.labels(to_numpy(batches)) == list(range(100))
        print([shard.data.tolist() for shard in batches[0][1].addressable_shards])
        with pytest.raises(tensorgen.ConfigError, match="drop_last=True"):
            support.loader_of("shards", batch_size=6).to_jax(sharding)
        import keras
        keras.distribution.set_distribution(keras.distribution.DataParallel())
        model = keras.Sequential([keras.Input((4, 6)), keras.layers.Lambda(lambda x: x[:, 0, 0] / 24)])
        predictions = tensorgen.predict(model, support.loader_of("shards", batch_size=33))[1]
        assert predictions.round().tolist() == list(range(100))
        """,
        {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "KERAS_BACKEND": "jax"},
    )
    assert out == "[[0, 1], [2, 3], [4, 5], [6, 7]]\n"


@pytest.mark.slow
def test_tensorflow_on_simulated_devices_and_under_a_strategy(shards, tmp_path):
    out, _ = run_script(
        tmp_path,
        """
        import keras, support, tensorflow as tf, tensorgen
        from tensorgen.testing import to_numpy
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
        loader = support.loader_of("shards", batch_size=10, num_workers=1)
        dataset = loader.to_tf("cpu:1")
        seen = {(y.device[-5:], loader.state_dict()["batch"] - (n + 1) % 10) for n, (x, y) in enumerate(dataset)}
        print(len(dataset), seen)
        other = support.loader_of("shards", batch_size=50)
        functions = []  # Each that is made for a device stays in the default graph, with about 60 kB.
        for _ in range(3):
            assert support.labels(to_numpy(list(other.to_tf("cpu:1")))) == list(range(100))
            assert [y.device[-5:] for x, y in other.to_tf("cpu:1").take(1)] == ["CPU:1"]
            functions.append(len(tf.compat.v1.get_default_graph().as_graph_def().library.function))
        assert len(set(functions)) == 1, functions
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        with strategy.scope():
            model = keras.Sequential([keras.Input((4, 6)), keras.layers.Flatten(), keras.layers.Dense(1)])
            model.compile("sgd", "mae")
            inputs = {"x": keras.Input((4, 6)), "y": keras.Input(())}
            echo = keras.Model(inputs, [inputs["x"][:, 0, 0] / 24, inputs["y"] * 2])
        ids, outputs = tensorgen.predict(echo, support.loader_of("shards", {"x": "x", "y": "y"}, batch_size=33))
        assert [output.round().tolist() for output in outputs] == [list(range(100)), list(range(0, 200, 2))]
        divided = strategy.experimental_distribute_dataset(dataset)
        for _ in range(2):
            batches = list(divided)
            assert support.labels(to_numpy(batches)) == list(range(100))
        model.fit(dataset, epochs=2, verbose=0)
        print([part.numpy().tolist() for part in batches[0][1].values], loader.stats.samples)
        """,
        {"KERAS_BACKEND": "tensorflow"},
    )
    assert out == "10 {('CPU:1', 0)}\n[[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]] 100\n"


@pytest.mark.slow
@pytest.mark.tensorgen_framework("torch")
@pytest.mark.filterwarnings("ignore")
def test_lightning_trains_on_it_and_resumes_from_its_checkpoint(shards, tmp_path, tensorgen_device):
    import lightning
    import torch

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

        def training_step(self, batch):
            self.seen += labels([to_numpy(batch)])
            return (self.weight * batch[0]).mean()

        def validation_step(self, batch):
            assert labels([to_numpy(batch)])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(epochs, **more):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator=tensorgen_device.kind, devices=1, max_epochs=epochs, default_root_dir=tmp_path, **quiet
        )
        with loader_of(shards, num_workers=1, **SHUFFLED) as loader:
            validation = loader_of(shards).to_torch(tensorgen_device)
            trainer.fit(module := Module(), loader.to_torch(tensorgen_device), validation, **more)
        return module.seen, trainer.checkpoint_callback.best_model_path

    first, checkpoint = fit(2)
    plain = loader_of(shards, **SHUFFLED)
    assert first + fit(3, ckpt_path=checkpoint)[0] == [number for _ in range(3) for number in labels(plain)]


def test_a_frameworks_own_name_for_a_device():
    import torch

    assert get_device("torch", torch.device("cpu")).native == "cpu"


def test_a_loader_is_refused_as_a_dataset(shards):
    data = pytest.importorskip("torch.utils.data")
    with loader_of(shards) as loader, pytest.raises(ConfigError, match=r"loader\.to_torch\(\) in place"):
        next(iter(data.DataLoader(loader, batch_size=2)))
