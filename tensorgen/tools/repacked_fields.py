"""The fields that load repacked shards, where images are still encoded, and each column of a frame is a dataset."""

from __future__ import annotations

from collections.abc import Mapping

from tensorgen.fields.array_spec import PartialShape
from tensorgen.tools.field_calls import FieldCall, model_field, stored_field
from tensorgen.tools.field_view import holds_images, is_opaque_of_many_sizes
from tensorgen.tools.file_formats import FileFormat
from tensorgen.tools.guess import GuessedSamples
from tensorgen.tools.inventory import DatasetSummary
from tensorgen.tools.pandas_frames import frames_of, is_numeric, is_read_by_column
from tensorgen.tools.proposals import proposals


def repacked_field(name: str, shape: PartialShape | None, source: DatasetSummary | None) -> FieldCall:
    """Return the field for one dataset of the shards, given a sample's shape and the dataset that it was made from."""
    call = FieldCall(name, {"shape": shape} if None in (shape or ()) else {})
    if source is None or source.usual.enum:
        return call
    wanted, stored = model_field(name, source), stored_field(name, source)
    if "classes" in wanted.arguments and "missing" in stored.arguments:
        return wanted.with_arguments(sentinel=stored.arguments["missing"])
    if holds_images(source) or "classes" in wanted.arguments:
        return wanted
    return call.with_arguments(shape=(None,)) if is_opaque_of_many_sizes(source) else call


def likeliest_repacked_fields(guess: GuessedSamples, by_source: Mapping[str, FieldCall]) -> list[FieldCall]:
    """Return the input, and any output, that `inspect` proposes for the source, as fields of the shards.

    `by_source` has the field for each dataset or column that was copied, by its path in the source.
    """
    if guess.file_format in (None, FileFormat.WELL, FileFormat.MATLAB):
        return [by_source[name] for name in guess.pair if name in by_source] or list(by_source.values())[:1]
    likeliest, *_ = proposals(guess, [], [])
    # A member of an old h5ad's `obs` is copied as bare codes, without the names that its classes need.
    outputs = [call for call in likeliest.outputs if not {"member", "classes"} <= call.arguments.keys()]
    fields = (_counterpart(guess, call, by_source) for call in (*likeliest.inputs, *outputs))
    return [call for call in fields if call is not None]


def _counterpart(guess: GuessedSamples, call: FieldCall, by_source: Mapping[str, FieldCall]) -> FieldCall | None:
    """Return the field of the shards that gives what a field of the source does, or None if that was not copied."""
    if isinstance(call.path, list):
        paths = call.path
    elif is_read_by_column(guess.datasets[call.path]):
        features = call.arguments.get("features")
        (columns, _), *_ = frames_of(guess.datasets[call.path])
        names = features if isinstance(features, list) else [column.name for column in columns if is_numeric(column)]
        paths = [f"{call.path}/{name}" for name in names]
    elif call.path in by_source and "member" in call.arguments:
        return by_source[call.path].with_arguments(member=call.arguments["member"])
    else:
        return by_source.get(call.path)
    copied = [str(by_source[path].path) for path in paths if path in by_source]
    return FieldCall(copied) if copied else None
