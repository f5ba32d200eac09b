"""The warning for a state that is saved while two iterations over one loader overlap."""

import itertools

import pytest

from support import loader_of

WARNING = "a second iterator over this loader"


@pytest.fixture
def loader(shards):
    return loader_of(shards, batch_size=10)


@pytest.mark.parametrize("peek_at", [0, 4])
@pytest.mark.parametrize("steps_later", [0, 1, 5])
def test_a_state_after_a_peek_in_mid_epoch_warns_once(loader, caplog, peek_at, steps_later):
    for step, _ in enumerate(loader):
        if step == peek_at:
            next(iter(loader))
            assert not caplog.messages
        if step == peek_at + steps_later:
            assert loader.state_dict() == loader.state_dict()
    assert [WARNING in message and "loader.batch(i)" in message for message in caplog.messages] == [True]


def test_a_peek_whose_iterator_is_kept_warns(loader, caplog):
    epoch, peek = iter(loader), iter(loader)
    for iterator in epoch, epoch, peek:
        next(iterator)
    loader.state_dict()
    assert WARNING in caplog.text


def test_a_whole_pass_in_mid_epoch_warns_once_the_epoch_goes_on(loader, caplog):
    for step, _ in enumerate(loader):
        if step == 2:
            list(loader.with_ids())
    loader.state_dict()
    assert WARNING in caplog.text


def peek_first(loader):
    next(iter(loader))


def keep_a_peek(loader):
    kept = iter(loader)
    next(kept)
    return kept


def break_off(loader):
    list(itertools.islice(loader, 6))


def look_by_number(loader):
    for _ in loader:
        loader.batch(3)
        loader.arrays()
        loader.state_dict()


def peek_in_an_earlier_epoch(loader):
    for _ in loader:
        next(iter(loader))


def leave_by_set_epoch(loader):
    kept = iter(loader)
    list(itertools.islice(kept, 6))
    loader.set_epoch(1)
    return kept


@pytest.mark.parametrize(
    "before", [peek_first, keep_a_peek, break_off, look_by_number, peek_in_an_earlier_epoch, leave_by_set_epoch]
)
def test_sound_use_draws_no_warning(loader, caplog, before):
    _kept = before(loader)
    for _ in range(2):
        assert [loader.state_dict()["batch"] for _ in loader] == [*range(1, 10), 0]
        loader.state_dict()
    assert not caplog.messages
