"""What a model really receives. scripts/test runs this on each back end."""

import json
import types

import numpy as np
import pytest

import tensorgen
from support import SMALL_BUFFER, STORAGES, as_bytes, labels, run_script, write, write_shards
from tensorgen import ConfigError, Loader, TensorGenerator

keras = pytest.importorskip("keras")
ops = keras.ops

pytestmark = [
    pytest.mark.filterwarnings("ignore:Your input ran out of data"),
    pytest.mark.filterwarnings("ignore:`shuffle=True` was passed"),
]


class Recorder(keras.layers.Layer):
    """Keeps the number of each sample in its weights, which works in any back end's compiled step."""

    def build(self, shape):
        self.log = self.add_weight((2, 2000), "zeros", trainable=False)
        self.counts = self.add_weight((2,), "zeros", dtype="int32", trainable=False)

    def call(self, x, training=False):
        numbers, kind = ops.round(x[:, 0, 0] / 24), int(bool(training))
        steps = ops.cumsum(ops.ones_like(numbers, "int32"))
        places = ops.stack([steps * 0 + kind, self.counts[kind] + steps - 1], axis=1)
        self.log.assign(ops.scatter_update(self.log, places, numbers))
        self.counts.assign(self.counts + ops.max(steps) * ops.convert_to_tensor([1 - kind, kind], "int32"))
        return numbers[:, None]

    def compute_output_shape(self, shape):
        return shape[0], 1


def make_model(**options):
    scale = keras.layers.Dense(1, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((None, 6)), Recorder(), scale])
    model.compile(keras.optimizers.SGD(0.0), "mae", **options)
    return model


def received(model, training=True):
    recorder = model.layers[0]
    count = ops.convert_to_numpy(recorder.counts)[int(training)]
    return ops.convert_to_numpy(recorder.log)[int(training), :count].astype(int).tolist()


def generator(paths, **arguments):
    return TensorGenerator(paths, **{"seed": 0, "batch_size": 10, "num_workers": 0} | arguments)


def planned(paths, count, **arguments):
    loader = Loader(paths, **{"seed": 0, "batch_size": 10, "num_workers": 0} | arguments)
    return [number for _ in range(count) for number in labels(loader)]


@pytest.mark.parametrize("batch_size", [8, 50, 100], ids=["many batches", "two batches", "one batch"])
def test_fit_with_validation_gets_each_epoch_in_its_planned_order(tmp_path, batch_size):
    paths = write_shards(tmp_path, **STORAGES["blocks"])
    arguments = {"batch_size": batch_size, "shuffle_buffer": SMALL_BUFFER}
    model = make_model()
    with generator(paths, num_workers=2, **arguments) as train, generator(paths, seed=1, **arguments) as valid:
        assert isinstance(train, keras.utils.PyDataset)
        history = model.fit(train, validation_data=valid, epochs=2, verbose=0).history
        model.fit(train, verbose=0)
    assert received(model) == planned(paths, 3, **arguments)
    assert received(model, training=False) == planned(paths, 2, seed=1, **arguments)
    assert history == {"loss": [0, 0], "val_loss": [0, 0]}
    assert (train.stats.epoch, train.stats.samples, valid.stats.epoch) == (2, 100, 1)


@pytest.mark.parametrize(("steps", "epochs", "samples"), [(5, 4, 200), (4, 5, 180), (1, 12, 120), (10, 2, 200)])
def test_steps_per_epoch_and_validation_steps(shards, steps, epochs, samples):
    model, valid = make_model(), generator(shards, shuffle=False)
    model.fit(
        generator(shards), steps_per_epoch=steps, epochs=epochs, validation_data=valid, validation_steps=3, verbose=0
    )
    assert received(model) == planned(shards, 2)[:samples]
    assert received(model, training=False) == list(range(30)) * epochs


def test_repeat_with_any_steps_and_a_second_fit(shards):
    model, train = make_model(), generator(shards)
    model.fit(train.repeat(), steps_per_epoch=7, epochs=3, callbacks=[train.callback()], verbose=0)
    assert received(model) == planned(shards, 3)[:210]
    assert train.state_dict().items() >= {"epoch": 2, "batch": 1}.items()
    model.fit(train, verbose=0)
    assert received(model)[210:] == planned(shards, 4)[300:]


def test_repeat_without_the_callback(shards):
    model = make_model()
    model.fit(generator(shards).repeat(), steps_per_epoch=13, epochs=2, verbose=0)
    assert received(model) == planned(shards, 3)[:260]


def test_a_callback_that_reads_the_generator(shards):
    model, train, looks = make_model(), generator(shards), []
    reader = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: looks.append((len(train), train[3], train.batch(3)))
    )
    model.fit(train, epochs=2, callbacks=[reader], verbose=0)
    assert received(model) == planned(shards, 2)
    assert all(length == 10 and as_bytes([a]) == as_bytes([b]) for length, a, b in looks)


def test_class_weight_and_sample_weight(tmp_path):
    y = np.arange(20) % 2
    path = write(tmp_path / "a.h5", x=np.full((20, 4, 6), 24 * 5, "f4"), y=y, w=np.where(y, 3, 1).astype("f4"))
    model = make_model()
    loss = (5 * 1 + 4 * 3) / 2
    assert model.fit(generator(path), class_weight={0: 1, 1: 3}, verbose=0).history["loss"] == pytest.approx([loss])
    assert model.evaluate(generator(path, sample_weight="w"), verbose=0) == pytest.approx(loss)


def test_predict_follows_the_batches_and_tensorgen_predict_the_files(shards, caplog):
    model, shuffled = make_model(), generator(shards, batch_size=30, drop_last=True)
    assert model.predict(shuffled, verbose=0).ravel().tolist() == planned(shards, 1, batch_size=30, drop_last=True)
    before = shuffled.state_dict()
    ids, predictions = tensorgen.predict(model, shuffled)
    assert (ids[39:41], len(ids)) == (["s0:39", "s1:0"], 100)
    assert predictions.ravel().tolist() == list(range(100))
    assert shuffled.state_dict() == before
    assert not [record for record in caplog.records if record.name == "tensorgen"]


def test_tensorgen_predict_never_replaces_and_warns_of_randomness(tmp_path, caplog):
    paths = write_shards(tmp_path, **STORAGES["blocks"])
    arguments = {"on_error": "replace", "max_errors": 15, "shuffle_buffer": SMALL_BUFFER, "num_workers": 1}
    with generator(paths, transform=lambda s, rng: s if s[1] >= 15 + 0 * rng.random() else None, **arguments) as gen:
        ids, predictions = tensorgen.predict(make_model(), gen)
    assert (ids[0], len(ids)) == ("s0:15", 85)
    assert predictions.ravel().tolist() == list(range(15, 100))
    assert "randomly changed samples" in caplog.text
    with pytest.raises(ConfigError, match="cannot be matched to ids"):
        tensorgen.predict(make_model(), generator(paths, batch_transform=lambda b, rng: (b[0][:3],)))


def test_named_inputs_and_outputs(shards):
    inputs = {"trace": keras.Input((4, 6), name="trace"), "number": keras.Input((), name="number")}
    number = keras.layers.Reshape((1,))(inputs["number"])
    model = keras.Model(
        inputs, {"same": number, "other": keras.layers.Dense(1)(keras.layers.Flatten()(inputs["trace"]))}
    )
    model.compile("sgd", {"same": "mae", "other": "mae"})
    train = generator(shards, inputs={"trace": "x", "number": "y"}, outputs={"same": "y", "other": "y"})
    assert model.fit(train, verbose=0).history["same_loss"] == [0]
    assert tensorgen.predict(model, train)[1]["same"].ravel().tolist() == list(range(100))


@pytest.mark.parametrize("batch_size", [20, 100])
def test_an_axis_that_varies_though_the_first_two_batches_agree(shards, batch_size):
    def crop(batch, rng):
        return batch[0][:, : 2 if batch[1][0] == shorter else 4], batch[1]

    shorter = planned(shards, 4, batch_size=batch_size)[3 * batch_size]
    model = make_model()
    model.fit(generator(shards, batch_size=batch_size, batch_transform=crop), epochs=4, verbose=0)
    assert received(model) == planned(shards, 4, batch_size=batch_size)


class Interruption(Exception):
    pass


@pytest.mark.parametrize(("endless", "steps", "first"), [(False, None, 200), (False, 4, 80), (True, 7, 140)])
def test_the_callback_follows_initial_epoch(shards, endless, steps, first):
    model, train = make_model(), generator(shards)
    arguments = {"initial_epoch": 2, "epochs": 4, "steps_per_epoch": steps, "callbacks": [train.callback()]}
    history = model.fit(train.repeat() if endless else train, verbose=0, **arguments).history
    assert received(model) == planned(shards, 4)[first:][: 2 * 10 * (steps or 10)]
    assert len(history["data_wait_seconds"]) == 2


def test_the_callback_follows_backup_and_restore(shards, tmp_path):
    def interrupt(epoch, logs):
        if epoch == 2:
            raise Interruption

    def fit(*more):
        model, train = make_model(), generator(shards)
        callbacks = [train.callback(), keras.callbacks.BackupAndRestore(tmp_path / "backup"), *more]
        model.fit(train, epochs=4, callbacks=callbacks, verbose=0)
        return model

    with pytest.raises(Interruption):
        fit(keras.callbacks.LambdaCallback(on_epoch_begin=interrupt))
    assert received(fit()) == planned(shards, 4)


@pytest.mark.parametrize("stride", [1, 4])
def test_a_state_saved_during_fit_is_that_of_the_step_and_not_of_the_prefetch(shards, stride):
    train, states = generator(shards), []
    saver = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda step, logs: states.append(json.dumps(train.state_dict()))
    )
    make_model(steps_per_execution=stride).fit(train, epochs=2, callbacks=[saver, train.callback()], verbose=0)
    steps = [state["epoch"] * 10 + state["batch"] for state in map(json.loads, states)]
    assert steps == ([*range(1, 21)] if stride == 1 else [4, 8, 10, 14, 18, 20])
    model, resumed = make_model(), generator(shards)
    resumed.load_state_dict(json.loads(states[steps.index(4)]))
    model.fit(resumed, epochs=2, callbacks=[resumed.callback()], verbose=0)
    assert received(model) == planned(shards, 3)[40:240]


@pytest.mark.parametrize(("hook", "steps"), [("on_train_batch_end", None), ("on_epoch_end", 9)])
def test_without_the_callback_a_state_in_the_middle_of_a_pass_is_refused(shards, hook, steps):
    model, train, states = make_model(), generator(shards), []
    saver = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: states.append(train.state_dict()))
    model.fit(train, callbacks=[saver], verbose=0)
    assert (states[0]["epoch"], states[0]["batch"]) == (1, 0)
    saver = keras.callbacks.LambdaCallback(**{hook: lambda step, logs: train.state_dict()})
    with pytest.raises(ConfigError, match=r"generator.callback\(\)"):
        model.fit(train, steps_per_epoch=steps, callbacks=[saver], verbose=0)


def test_sharding_by_keras_is_refused_with_the_cure(shards, monkeypatch):
    simulated = types.SimpleNamespace(auto_shard_dataset=True, num_data_shards=2, data_shard_id=1)
    for module in keras.distribution, keras.src.distribution.distribution_lib:
        monkeypatch.setattr(module, "distribution", lambda: simulated)
    with pytest.raises(ConfigError, match=r"auto_shard_dataset = False.*rank="):
        keras.src.trainers.epoch_iterator.EpochIterator(generator(shards))
    with pytest.raises(ConfigError, match="num_workers"):
        generator(shards).workers = 4


@pytest.mark.parametrize(
    ("files", "inputs", "outputs", "layout"),
    [
        ("spanet_ttH.h5", ["INPUTS/Momenta/pt", "INPUTS/Momenta/MASK", "INPUTS/Met/met"], "TARGETS/h/b1", "auto"),
        ("caffe_sample_data*.h5", ["data"], "label", "auto"),
    ],
)
def test_training_on_public_files_with_8_workers(corpus, files, inputs, outputs, layout):
    keras.utils.set_random_seed(0)
    with TensorGenerator(corpus / "ml" / files, inputs, outputs, layout=layout, batch_size=10, num_workers=8) as train:
        tensors = [keras.Input(x.shape[1:]) for x in train.batch(0)[0]]
        flat = keras.layers.Concatenate()([keras.layers.Reshape((-1,))(tensor) for tensor in tensors])
        model = keras.Model(tensors, keras.layers.Dense(1)(keras.layers.BatchNormalization()(flat)))
        model.compile(keras.optimizers.SGD(0.001), "mse")
        losses = model.fit(train, epochs=3, verbose=0).history["loss"]
        assert len(train.worker_pids) == 8
    assert losses[-1] < losses[0]
    assert train.stats.samples in (20, 1000)


def test_a_script_that_stops_in_the_middle_of_a_pass_exits_cleanly(shards, tmp_path):
    out, err = run_script(
        tmp_path,
        """
        import time, keras
        from tensorgen import TensorGenerator
        model = keras.Sequential([keras.Input((4, 6)), keras.layers.Flatten(), keras.layers.Dense(1)])
        model.compile("adam", "mae")
        train = TensorGenerator("shards", batch_size=2, num_workers=2, transform=lambda s, rng: time.sleep(0.01) or s)
        model.fit(train.repeat(), steps_per_epoch=5, shuffle=False, verbose=0)
        print("trained")
        """,
    )
    assert out == "trained\n"
    assert "Traceback" not in err
    assert "tensorgen" not in err


def test_other_readers_in_the_middle_of_a_pass_disturb_nothing(shards):
    model, train, looks = make_model(), generator(shards), []

    def read(epoch, logs):
        looks.append(labels(train[i] for i in range(len(train))))
        model.predict(train, verbose=0)

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=read)]
    model.fit(train, steps_per_epoch=3, epochs=3, validation_data=train, callbacks=callbacks, verbose=0)
    assert received(model) == planned(shards, 1)[:90]
    assert [*looks, labels(train[i] for i in range(10))] == [planned(shards, 1)] * 4


def test_passes_of_one_step_are_no_probes(shards):
    model, train, valid = make_model(), generator(shards), generator(shards)
    for _ in range(3):
        model.fit(train, steps_per_epoch=1, validation_data=valid, validation_steps=1, verbose=0)
    firsts = np.reshape(planned(shards, 3), (3, 100))[:, :10].ravel().tolist()
    assert received(model) == received(model, training=False) == firsts


def test_one_fit_after_another_with_the_callback_goes_on(shards):
    model, train = make_model(), generator(shards)
    for _ in range(3):
        model.fit(train, callbacks=[train.callback()], verbose=0)
    assert received(model) == planned(shards, 3)


def test_a_state_after_a_failed_step_counts_only_the_finished_ones_and_their_failures(shards):
    arguments = {"shuffle": False, "on_error": "replace", "max_errors": 2}
    train = generator(shards, transform=lambda s, rng: None if s[1] in (1, 2, 95) else s, **arguments)
    with pytest.raises(Exception, match="3 samples have failed"):
        make_model().fit(train, callbacks=[train.callback()], verbose=0)
    assert train.state_dict().items() >= {"epoch": 0, "batch": 9, "failed": 2}.items()
    assert labels([train[3]]) == list(range(30, 40))


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="only TensorFlow fixes the types")
def test_a_type_that_changes_between_batches_is_never_cast_in_silence(shards):
    train = generator(shards, shuffle=False, transform=lambda s, rng: (s[0], 0 if s[1] < 90 else 0.5))
    with pytest.raises(Exception, match="int64 in the first batch and float64 in this one"):
        make_model().fit(train, verbose=0)


def test_the_plain_rule_serves_a_caller_that_is_not_recognised(shards):
    train = generator(shards)

    def one_pass(indices):
        train.on_epoch_begin()
        assert train.num_batches == 10
        seen = labels(train[index] for index in indices)
        train.on_epoch_end()
        return seen

    assert one_pass([0]) == planned(shards, 1)[:10]
    assert one_pass(range(9, -1, -1)) + one_pass([3, 1, 4, 0, 5, 9, 2, 6, 8, 7]) == planned(shards, 2)


def test_fit_on_bags_padded_to_each_batchs_longest_with_a_mask(tmp_path):
    lengths = [3] * 20 + [1, 7, 2, 5]  # The batches that TensorFlow takes its shapes from are all alike.
    path = write(
        tmp_path / "a.h5",
        **{
            f"s{n}__{k}": v
            for n, size in enumerate(lengths)
            for k, v in (("x", np.ones((size, 2), "f4")), ("y", 2.0 * size))
        },
    )
    bag = tensorgen.Field("x", shape=(None, 2), pad=9)
    inputs = {"bag": keras.Input((None, 2)), "mask": keras.Input((None,))}
    total = ops.sum(ops.sum(inputs["bag"], axis=-1) * inputs["mask"], axis=1, keepdims=True)
    model = keras.Model(inputs, keras.layers.Dense(1, kernel_initializer="ones")(total))
    model.compile(keras.optimizers.SGD(0.0), "mae")
    samples = tensorgen.Samples(path, {"bag": bag, "mask": bag.mask()}, "y", tensorgen.Groups(), num_workers=0)
    with generator(samples, batch_size=2, shuffle=False) as train:
        assert model.fit(train, epochs=2, verbose=0).history["loss"] == [0, 0]
        _, predictions, targets = tensorgen.predict(model, train, targets=True)
    assert predictions.ravel().tolist() == targets.tolist() == [2 * size for size in lengths]


def test_the_three_generators_of_one_call_feed_fit_and_evaluate(shards):
    model = make_model()
    train, valid, test = TensorGenerator.train_valid_test(shards, batch_size=10, num_workers=0)
    model.fit(train, validation_data=valid, verbose=0)
    model.evaluate(test, verbose=0)
    assert (len(received(model)), sorted(received(model) + received(model, training=False))) == (70, list(range(100)))


def test_text_is_refused_by_name(tmp_path):
    path = write(tmp_path / "a.h5", x=np.ones((4, 1, 6)), y=np.array([b"a"] * 4))
    with pytest.raises(ConfigError, match="'y' is text"):
        make_model().fit(generator(path), verbose=0)


@pytest.mark.parametrize(("sees", "warnings"), [(0, 1), (1, 0)])
def test_a_simulated_gpu_that_the_back_end_does_not_see_draws_one_warning(shards, caplog, monkeypatch, sees, warnings):
    from tensorgen.testing import simulated_gpus

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with simulated_gpus(**{keras.backend.backend(): sees}):
        assert [generator(shards).num_batches for _ in range(2)] == [10, 10]
    assert caplog.text.count("Training will run on the CPU. The CUDA driver sees 1 GPU") == warnings


@pytest.mark.skipif(keras.backend.backend() != "torch", reason="only PyTorch's back end is given tensors")
@pytest.mark.parametrize("weights", [None, {1: 3}])
@pytest.mark.parametrize("dtype", ["?", "u1", "u2", "u4", "i1", "i2", "i4", "i8", "f2", "f4", "f8"])
def test_keras_on_torch_gets_tensors_that_it_converts_as_it_would_arrays(tmp_path, dtype, weights, monkeypatch):
    class Subclass(TensorGenerator):
        def __getitem__(self, index):
            batch = super().__getitem__(index)
            assert isinstance(batch[0], np.ndarray)
            return batch

    def first_batch(dataset):
        adapter = keras.src.trainers.data_adapters.get_data_adapter(dataset, class_weight=weights)
        return next(iter(adapter.get_torch_dataloader()))

    path = write(tmp_path / "a.h5", x=np.array([0, 1, 2**40 + 200, -1]).astype(dtype.replace("f2", "u1")), y=[0, 1] * 2)
    arguments = {"inputs": tensorgen.Field("x", dtype=dtype), "outputs": "y", "seed": 0, "num_workers": 0}
    train, expected = TensorGenerator(path, **arguments), first_batch(Subclass(path, **arguments))
    assert all(isinstance(leaf, np.ndarray) for leaf in (*train[0], *next(iter(train)), *train.repeat()[0]))
    monkeypatch.setattr(train, "batch", lambda *_, batch=train[0]: batch)
    for batch in first_batch(train), first_batch(train.repeat()):
        assert [(leaf.dtype, leaf.tolist()) for leaf in batch] == [(leaf.dtype, leaf.tolist()) for leaf in expected]
        if dtype not in ("u2", "u4", "i8", "f8"):  # Keras may change these types.
            assert batch[0].data_ptr() == train[0][0].ctypes.data


@pytest.mark.parametrize("world_size", [1, 3])
def test_fit_goes_on_from_a_state_of_two_ranks_with_every_sample_that_is_left(shards, world_size):
    seen = []
    for rank in range(2):
        first = Loader(shards, seed=0, batch_size=10, num_workers=0, rank=rank, world_size=2)
        seen += labels(batch for _, batch in zip(range(2), first, strict=False))
    for rank in range(world_size):
        share = {"rank": rank, "world_size": world_size}
        model, train, states = make_model(), generator(shards, **share), []
        plain = Loader(shards, seed=0, batch_size=10, num_workers=0, **share)
        for resumed in train, plain:
            resumed.load_state_dict(first.state_dict())
        steps = [(labels([batch]), plain.state_dict()) for _ in range(2) for batch in plain][: len(train)]
        saver = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda step, logs, train=train, states=states: states.append(train.state_dict())
        )
        model.fit(train, callbacks=[train.callback(), saver], verbose=0)
        assert received(model) == [number for numbers, _ in steps for number in numbers]
        assert states == [state for _, state in steps]
        seen += received(model)[: 60 // world_size]
    assert sorted(seen) == list(range(100))
