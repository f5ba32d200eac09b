"""From a user's description to the samples that it means."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorgen.api.field_reader import FieldReader, without_values
from tensorgen.discovery.bind import bind
from tensorgen.discovery.discover import Discovery, DiscoveryResult
from tensorgen.discovery.requested import Fields, request_fields
from tensorgen.discovery.scanned_datasets import without_paired_files
from tensorgen.discovery.table_fields import as_keys
from tensorgen.discovery.table_samples import TableSamples
from tensorgen.errors import ConfigError, Message
from tensorgen.faults import (
    Cause,
    Fault,
    FaultKind,
    error_for,
)
from tensorgen.fields.field import Field, as_field
from tensorgen.pipeline.stats import MOST_LISTED
from tensorgen.samples.file_set import FileSet
from tensorgen.samples.layouts import Layout, parent_group
from tensorgen.samples.range_set import RangeSet
from tensorgen.samples.selection import Selection
from tensorgen.samples.table_source import TableSource

logger = logging.getLogger("tensorgen")

_LOGGED_FAULTS = 5


@dataclass(frozen=True)
class SamplesSpec:
    #: The files, or a table's lines.
    source: list[str] | TableSamples
    inputs: Fields | None
    outputs: Fields | None
    sample_weight: Fields | None
    layout: Layout
    id: str | Field | None
    #: Whether what is faulty is left out.
    tolerant: bool
    #: Whether something will make odd shapes alike.
    ragged: bool = False
    #: Whether every field counts as an output, so that a sample which lacks some is kept among the unlabelled.
    all_labels: bool = False


def build_selection(described: SamplesSpec, field_reader: FieldReader) -> Selection:
    source, inputs, outputs = described.source, described.inputs, described.outputs
    file_set = source.file_set if isinstance(source, TableSamples) else FileSet(source, parent_group(described.layout))
    scanner = field_reader.scanner(None if file_set.has_groups else len(file_set.files))
    if inputs is None:
        inputs, outputs = Discovery(scanner, file_set, tolerant=described.tolerant, ragged=False).infer_fields()
    request = request_fields(inputs, outputs, described.sample_weight)
    request = replace(request, input_count=0) if described.all_labels else request
    if not isinstance(source, TableSamples):
        file_set = replace(file_set, files=without_paired_files(file_set.files, request.fields))
    id_field = None if described.id is None else as_field(described.id)
    discovery = Discovery(scanner, file_set, tolerant=described.tolerant, ragged=described.ragged)
    discovered = discovery.run(request if id_field is None else request.plus_input(id_field), described.layout)
    draft = _SelectionBuilder(discovered, described.tolerant)
    if isinstance(source, TableSamples):
        draft.keep_lines(source)
    if id_field is not None:
        draft.take_ids(id_field, field_reader)
    sample_index = draft.discovered.sample_index
    return draft.finished(
        Selection(
            bind(draft.discovered, request, field_reader.table_joiner(sample_index, sample_index.population)),
            sample_index.population,
        )
    )


class _SelectionBuilder:
    """What is learnt of single samples, once the shards are known."""

    def __init__(self, discovered: DiscoveryResult, tolerant: bool) -> None:
        self.discovered = discovered
        self._tolerant = tolerant
        self._order: Any = None
        self._faults: list[Fault] = []
        self._dropped = RangeSet.between([], [])

    def keep_lines(self, lines: TableSamples) -> None:
        sample_index, self._order, faults = lines.applied_to(self.discovered.sample_index)
        self.discovered = self.discovered._replace(sample_index=sample_index)
        self._note(faults)
        if not len(sample_index.population):
            raise error_for(faults[0])

    def take_ids(self, field: Field, field_reader: FieldReader) -> None:
        sample_index = self.discovered.sample_index
        if sample_index.locator.windows is not None or not (
            sample_index.locator.one_sample_per_shard or sample_index.locator.has_rows
        ):
            raise ConfigError("Windows and patches are named by their place, so they take no id=.")
        sample_set = bind(
            self.discovered, request_fields(field), field_reader.table_joiner(sample_index, sample_index.population)
        )
        ids = np.array(as_keys(field_reader.read(Selection(sample_set, sample_index.population)), "id"))
        _, first, which, counts = np.unique(ids, return_index=True, return_inverse=True, return_counts=True)
        repeats = np.flatnonzero(counts[which] > 1)
        numbers, name = sample_index.population.at(repeats), field._source_spec.name
        twins = np.flatnonzero(first[which] != np.arange(len(ids)))[:MOST_LISTED]
        others = sample_index.ids(sample_index.population.at(first[which[twins]]))
        self._note(
            [
                sample_index.fault(
                    number,
                    name,
                    Cause(
                        FaultKind.VALUE,
                        f"its id, {str(ids[twin])!r}, is also that of {other!r}, and ids must be unique",
                    ),
                )
                for twin, number, other in zip(twins, sample_index.population.at(twins).tolist(), others, strict=True)
            ]
        )
        self._dropped = RangeSet.of(numbers)  # There is no telling which of them a table means.
        given = TableSource(name, ids, np.zeros(len(ids), bool), np.arange(len(ids)), sample_index.population)
        self.discovered = self.discovered._replace(sample_index=replace(sample_index, given_ids=given))

    def finished(self, selection: Selection) -> Selection:
        sample_index, lacking = self.discovered.sample_index, self.discovered.unlabelled
        keys = sample_index.keys() if lacking else []
        left_out = sample_index.left_out | {keys[shard]: lacking[shard] for shard in sorted(lacking)}
        dropped, unlabelled = self._dropped, sample_index.samples_of(sorted(lacking)) & selection.numbers
        label_faults = set(lacking.values())
        for runs, describe, is_input in without_values(selection.sample_set):
            runs = (
                (runs & selection.numbers) - dropped - unlabelled
                if not is_input
                else (runs & selection.numbers) - dropped
            )
            faults = [describe(number) for number in runs.at(np.arange(min(len(runs), MOST_LISTED))).tolist()]
            self._note(faults)
            label_faults.update(() if is_input else faults)
            dropped, unlabelled = (dropped | runs, unlabelled) if is_input else (dropped, unlabelled | runs)
        whole = len(selection)
        selection = (selection if self._order is None else selection.of(self._order)).minus(dropped | unlabelled)
        faults = [*left_out.values(), *self._faults]
        if not len(selection) and (selection.sample_set.input_count or not len(unlabelled)):
            raise error_for(faults[-1] if self._faults else faults[0], preface="No sample has all of its fields. ")
        if faults:
            what = (
                "groups"
                if sample_index.id_names.file_set.has_groups
                else f"of {len(sample_index.id_names.file_set.files):,} files"
            )
            counts = [f"{len(left_out):,} {what}"] if left_out else []
            counts += [f"{max(whole - len(selection), len(self._faults)):,} samples"] if self._faults else []
            listed = "".join(f"\n  {fault}" for fault in faults[:_LOGGED_FAULTS])
            start = f"Leaving out {' and '.join(counts)}, which"
            logger.warning(Message(f"{start} stats.errors lists:{listed}", f"{start} `tensorgen check` lists:{listed}"))
        return replace(
            selection,
            unlabelled=unlabelled - dropped,
            left_out=left_out,
            excluded=tuple(self._faults[:MOST_LISTED]),
            unlabelled_faults=frozenset(label_faults),
        )

    def _note(self, faults: list[Fault]) -> None:
        if faults and not self._tolerant:
            raise error_for(faults[0])
        self._faults += faults
