import copy
import dataclasses
import json
import pickle

import pytest

from support import loader_of
from tensorgen import DataError, Field
from tensorgen.errors import message_of
from tensorgen.faults import Cause, FaultKind


def refuse_three(value):
    if value == 3:
        raise ValueError("a three")


def test_a_fault_in_the_statistics_is_four_plain_values(shards):
    with loader_of(shards, Field("y", validate=refuse_three), on_error="skip") as loader:
        list(loader)
    (fault,) = loader.stats.errors
    file, dataset, sample, cause = dataclasses.astuple(fault)
    assert (file, dataset, sample) == (str(shards[0]), "y", "s0:3")
    assert cause.startswith("validate raised ValueError: a three\nTraceback")
    assert json.loads(json.dumps(vars(fault))) == {"file": file, "dataset": dataset, "sample": sample, "cause": cause}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_cause_keeps_its_kind_and_its_parts_when_it_is_copied(duplicate):
    cause = Cause(FaultKind.SHAPE, "it is short", "Pad it", detail="\ntrace", short_detail=" (a.py:1)")
    assert (duplicate(cause), vars(duplicate(cause))) == ("it is short. Pad it\ntrace", vars(cause))


def test_an_error_has_a_traceback_for_programs_and_only_its_line_for_a_terminal(shards):
    with pytest.raises(DataError, match="Traceback") as raised:
        loader_of(shards, Field("y", validate=refuse_three)).batch(0)
    line = refuse_three.__code__.co_firstlineno + 2
    error = pickle.loads(pickle.dumps(raised.value))
    assert message_of(error).for_terminal.endswith(f"validate raised ValueError: a three ({__file__}:{line})")
