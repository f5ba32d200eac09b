"""What a generator refuses and warns of, by what Keras is doing. Older and newer releases of Keras are simulated."""

import copy

import pytest

from tensorgen import ConfigError, TensorGenerator

keras = pytest.importorskip("keras")

pytestmark = [
    pytest.mark.filterwarnings("ignore:Your input ran out of data"),
    pytest.mark.filterwarnings("ignore:`shuffle=True` was passed"),
]


@pytest.fixture(scope="module")
def model():
    model = keras.Sequential([keras.Input((4, 6)), keras.layers.Flatten(), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mae")
    return model


@pytest.fixture
def generator(shards):
    return lambda **arguments: TensorGenerator(shards, batch_size=25, seed=0, num_workers=0, **arguments)


@pytest.fixture
def warnings(caplog):
    return lambda: [record.message for record in caplog.records if record.name == "tensorgen"]


@pytest.mark.parametrize(
    ("shuffle", "endless", "steps", "warns"),
    [
        (True, False, 2, True),
        (True, True, 6, True),
        (False, False, 2, False),
        (True, False, 4, False),
        (True, False, None, False),
    ],
)
def test_validation_steps_on_a_shuffled_generator_warn_once(model, generator, warnings, shuffle, endless, steps, warns):
    valid = generator(shuffle=shuffle)
    data = valid.repeat() if endless else valid
    model.fit(generator(), steps_per_epoch=1, epochs=2, validation_data=data, validation_steps=steps, verbose=0)
    assert ["shuffle=False" in message for message in warnings()] == ([True] if warns else [])


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="to_tf is for TensorFlow")
def test_validation_steps_on_a_shuffled_dataset_warn_too(model, generator, warnings):
    model.fit(generator(), epochs=2, validation_data=generator().to_tf("cpu"), validation_steps=2, verbose=0)
    assert ["validation_steps=2" in message for message in warnings()] == [True]


def test_a_deep_copy_of_the_callback_follows_the_same_generator(model, generator):
    train = generator()
    callbacks = [train.callback()]
    for epoch in 3, 1:  # As KerasTuner's trials do.
        model.fit(train, initial_epoch=epoch, epochs=epoch + 1, callbacks=copy.deepcopy(callbacks), verbose=0)
        assert (train.stats.epoch, train.state_dict()["epoch"]) == (epoch, epoch + 1)


CALLS = {
    "fit": lambda model, make: model.fit(make(), verbose=0),
    "fit in order": lambda model, make: model.fit(make(shuffle=False), validation_data=make(), verbose=0),
    "fit with a transform": lambda model, make: model.fit(make(shuffle=False, transform=lambda s, _: s), verbose=0),
    "steps_per_epoch": lambda model, make: model.fit(make(shuffle=False), steps_per_epoch=2, verbose=0),
    "repeat": lambda model, make: model.fit(make().repeat(), steps_per_epoch=2, verbose=0),
    "validation_steps": lambda model, make: model.fit(
        make(shuffle=False), validation_data=make(shuffle=False), validation_steps=2, verbose=0
    ),
    "evaluate": lambda model, make: model.evaluate(make(), verbose=0),
    "predict": lambda model, make: model.predict(make(), steps=2, verbose=0),
    "evaluate with steps": lambda model, make: model.evaluate(make(), steps=2, verbose=0),
}
WITH_STEPS = {"steps_per_epoch", "repeat", "validation_steps"}
if keras.backend.backend() != "tensorflow":
    WITH_STEPS.add("evaluate with steps")


@pytest.mark.parametrize(
    ("version", "expected"),
    [("3.4.1", {"fit", "fit with a transform", *WITH_STEPS}), ("3.6.0", WITH_STEPS), ("3.10.0.dev2025", set())],
)
def test_a_simulated_old_keras_is_refused_just_what_goes_wrong(model, generator, monkeypatch, version, expected):
    monkeypatch.setattr(keras, "__version__", version)
    refusals = {}
    for name, call in CALLS.items():
        try:
            call(model, generator)
        except ConfigError as error:
            refusals[name] = str(error)
    assert refusals.keys() == expected
    assert all(f"Keras {version}" in text and "keras>=3.8" in text for text in refusals.values())
    assert len(list(generator())) == 4


def test_a_simulated_keras_that_has_renamed_its_internals_draws_one_warning(model, generator, warnings, monkeypatch):
    iterator_class = keras.src.trainers.epoch_iterator.EpochIterator
    renamed = iterator_class._enumerate_iterator

    def iterate(self):
        self._epoch_iterator = renamed(self)
        return self

    monkeypatch.delattr(iterator_class, "_enumerate_iterator")
    monkeypatch.setattr(iterator_class, "__iter__", iterate)
    train = generator()
    assert (len(list(train)), warnings()) == (4, [])
    model.fit(train, epochs=2, verbose=0)
    assert ["lacks EpochIterator._enumerate_iterator" in message for message in warnings()] == [True]


@pytest.mark.parametrize("module", ["tf_keras.src.engine.data_adapter", "keras.engine.data_adapter"])
def test_a_simulated_keras_2_is_told_of_to_tf(generator, module):
    train = generator()
    for dataset in train, train.repeat():
        assert not hasattr(dataset, "next")
        with pytest.raises(ConfigError, match=r"tf_keras or Keras 2\. Pass generator\.to_tf\(\)"):
            eval("hasattr(x, 'next')", {"__name__": module, "x": dataset})
