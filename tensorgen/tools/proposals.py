"""The ways of loading some files that `inspect` proposes: the likeliest, and the others where it cannot tell."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tensorgen.samples.layouts import Layout, Windows
from tensorgen.tools import format_rules
from tensorgen.tools.field_calls import FieldCall, model_field
from tensorgen.tools.field_view import category_names
from tensorgen.tools.file_formats import FileFormat
from tensorgen.tools.guess import GuessedSamples
from tensorgen.tools.pandas_frames import features_argument, frames_of, is_numeric

_MOST_ALTERNATIVES = 3
_MOST_MEMBERS = 8
_MOST_STACKED = 12


@dataclass(frozen=True)
class Proposal:
    """The fields and the layout of one call."""

    inputs: Sequence[FieldCall]
    outputs: Sequence[FieldCall]
    layout: Layout
    #: When it is the right one, for a proposal that is not the likeliest.
    when: str = ""


def proposals(guess: GuessedSamples, inputs: Sequence[str], outputs: Sequence[str]) -> list[Proposal]:
    """Return the proposals for a guess whose layout is settled, the likeliest first.

    `inputs` and `outputs` are the datasets that the user has named, if any.
    """
    if inputs:
        first = Proposal(_named_fields(guess, inputs), _named_fields(guess, outputs), guess.layout)
        if guess.file_format is FileFormat.WELL and guess.layout_is_by_convention and not outputs:
            first = _next_step(first, Windows(1, axis=1))
        return [first, *_other_layouts(guess, first), *_other_genes(first)]
    first = _likeliest(guess)
    others = *_other_layouts(guess, first), *_ragged_rows(guess, first), *_other_genes(first)
    return [first, *others, *_other_labels(guess, first), *_other_inputs(guess)]


def _likeliest(guess: GuessedSamples) -> Proposal:
    first = Proposal([_field(guess, guess.pair[0])], [_field(guess, name) for name in guess.pair[1:]], guess.layout)
    if guess.file_format is FileFormat.H5AD:
        labels = format_rules.cell_labels(guess.datasets)
        is_clear = len(labels) == 1 or (labels and format_rules.is_named_as_label(*labels[0]))
        return replace(first, outputs=[_label(guess, *labels[0])] if is_clear else [])
    if guess.file_format is FileFormat.WELL and guess.layout_is_by_convention:
        names = format_rules.likeliest_inputs(guess.file_format, guess.datasets)
        return _next_step(replace(first, inputs=[_field(guess, name) for name in names]), Windows(1, axis=1))
    if guess.input_summary.interpretation.dimensions and not guess.pair_is_inferred:
        return _with_variables_stacked(guess, first)
    if guess.file_format is FileFormat.MATLAB and guess.layout == "rows":
        return _by_matlab_rows(guess, first)
    if frames_of(guess.input_summary):
        return _with_label_column(guess, first)
    return first


def _named_fields(guess: GuessedSamples, names: Sequence[str]) -> list[FieldCall]:
    return [guess.along_rows(model_field(name, guess.datasets.get(name))) for name in names]


def _field(guess: GuessedSamples, name: str) -> FieldCall:
    """Return the field of a dataset that the user has not named. Of a table, it takes the first few numbers."""
    call = guess.along_rows(model_field(name, guess.datasets[name]))
    members = guess.datasets[name].interpretation.members
    takes_members = members and guess.file_format is not None and "dtype" not in call.arguments
    return call.with_arguments(member=list(members[:_MOST_MEMBERS])) if takes_members else call


def _label(guess: GuessedSamples, name: str, member: str) -> FieldCall:
    if not member:
        return model_field(name, guess.datasets[name])
    return FieldCall(name, {"member": member, "classes": category_names(guess.datasets[name], member)})


def _with_variables_stacked(guess: GuessedSamples, first: Proposal) -> Proposal:
    """Return the proposal with all the netCDF variables that have the input's dimensions as its channels."""
    dimensions = guess.input_summary.interpretation.dimensions
    data = format_rules.data_among(guess.datasets)
    alike = [
        name
        for name, summary in data.items()
        if summary.interpretation.dimensions == dimensions and summary.files.keys() == guess.input_summary.files.keys()
        if summary.usual.dtype.startswith(("int", "uint", "float")) and not category_names(summary)
    ]
    outputs = [name for name in guess.pair[1:] if format_rules.is_named_as_label(name, "")]
    alike = [name for name in alike if name not in outputs][:_MOST_STACKED]
    first = replace(first, outputs=[_field(guess, name) for name in outputs])
    if len(alike) < 2:
        return first
    is_packed = any(each.packing for name in alike for each in data[name].interpretations)
    return replace(first, inputs=[FieldCall(alike, {"decode": "cf"} if is_packed else {})])


def _next_step(proposal: Proposal, layout: Windows) -> Proposal:
    """Return the proposal that predicts the inputs' next step from their present one."""
    inputs, outputs = ([call.with_arguments(offsets=offset) for call in proposal.inputs] for offset in (0, 1))
    return Proposal(inputs, outputs, layout)


def _by_matlab_rows(guess: GuessedSamples, first: Proposal) -> Proposal:
    """Return the proposal for MATLAB's rows, which HDF5 has as the last axis, unless the samples seem to be columns."""
    if guess.rows_are_last:
        return first
    shape = guess.input_summary.usual.shape or ()
    if len(shape) != 2 or shape[-1] == 1 or format_rules.agree_along(0, guess.datasets, guess.pair):
        return first
    return Proposal([first.inputs[0].with_arguments(axis=-1)], [], "rows")


def _with_label_column(guess: GuessedSamples, first: Proposal) -> Proposal:
    """Return the proposal for a pandas frame, with any column that is named as a label for its output."""
    store = guess.pair[0]
    (columns, _), *_ = frames_of(guess.input_summary)
    for column in columns:
        path = f"{store}/{column.name}"
        is_label = column.name == "y" or format_rules.is_named_as_label(column.name, "")
        if is_label and (column.categories or is_numeric(column)) and len(columns) > 1:
            inputs = [FieldCall(store, features_argument(guess.input_summary, [column.name]))]
            return replace(first, inputs=inputs, outputs=[model_field(path, guess.datasets.get(path))])
    return first


def _other_layouts(guess: GuessedSamples, first: Proposal) -> Iterator[Proposal]:
    if guess.layout_is_ambiguous:
        if guess.layout == "files":
            yield replace(first, layout="rows", when="If each row is a sample")
        else:
            yield replace(first, layout="files", when="If each file is a sample")
    if "axis" in first.inputs[0].arguments:
        inputs = [call.without("axis") for call in first.inputs]
        yield Proposal(inputs, [], "rows", "If each of MATLAB's columns is a sample, and not each of its rows")
    if guess.layout == "files" and format_rules.agree_on_matlab_rows(guess.file_format, guess.datasets, guess.pair):
        yield _along_axis(first, -1, "If each of MATLAB's rows is a sample")
    time_axis = format_rules.time_axis(guess.input_summary)
    if time_axis == 0 and guess.layout == "rows" and not first.outputs:
        yield replace(_next_step(first, Windows(1)), when="To predict the next step of time")
    elif time_axis and not first.outputs:
        yield _along_axis(first, time_axis, "If each step of time is a sample")


def _along_axis(proposal: Proposal, axis: int, when: str) -> Proposal:
    inputs, outputs = (
        [call.with_arguments(axis=axis) for call in calls] for calls in (proposal.inputs, proposal.outputs)
    )
    return Proposal(inputs, outputs, "rows", when)


def _ragged_rows(guess: GuessedSamples, first: Proposal) -> Iterator[Proposal]:
    """Yield the input as ragged rows, for each dataset beside it that looks like their offsets."""
    if guess.file_format is None and not guess.shard_name:
        for name in format_rules.likely_row_splits(guess.datasets, guess.pair[0]):
            inputs = [first.inputs[0].with_arguments(row_splits=name)]
            yield Proposal(inputs, [], "rows", f"If {name!r} says where each sample's rows begin")


def _other_genes(first: Proposal) -> Iterator[Proposal]:
    if len(first.inputs) == 1 and first.inputs[0].arguments.get("features") == "intersection":
        inputs = [first.inputs[0].with_arguments(features="union")]
        yield replace(first, inputs=inputs, when="For what any file has, and not only what all have")


def _other_labels(guess: GuessedSamples, first: Proposal) -> Iterator[Proposal]:
    if guess.file_format is FileFormat.H5AD:
        for name, member in format_rules.cell_labels(guess.datasets)[len(first.outputs) :][:_MOST_ALTERNATIVES]:
            yield replace(first, outputs=[_label(guess, name, member)], when=f"To predict {member or name!r}")


def _other_inputs(guess: GuessedSamples) -> Iterator[Proposal]:
    if guess.file_format is not FileFormat.WELL:
        names = format_rules.likeliest_inputs(guess.file_format, guess.datasets)
        for name in [name for name in names if name not in guess.pair][:_MOST_ALTERNATIVES]:
            yield Proposal([_field(guess, name)], [], guess.layout, f"For {name!r}")
