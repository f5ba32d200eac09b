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
from tensorgen.errors import ConfigError, Fault, error_for
from tensorgen.fields.field import Field, as_field
from tensorgen.pipeline.stats import MOST_LISTED
from tensorgen.samples.file_set import FileSet
from tensorgen.samples.layouts import Layout, parent_group
from tensorgen.samples.range_set import RangeSet
from tensorgen.samples.selection import Selection
from tensorgen.samples.value_sources import TableSource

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


def build_selection(described: SamplesSpec, workshop: FieldReader) -> Selection:
    source, inputs, outputs = described.source, described.inputs, described.outputs
    scope = source.scope if isinstance(source, TableSamples) else FileSet(source, parent_group(described.layout))
    scanner = workshop.scanner(None if scope.has_groups else len(scope.files))
    if inputs is None:
        inputs, outputs = Discovery(scanner, scope, tolerant=described.tolerant, ragged=False).infer_fields()
    request = request_fields(inputs, outputs, described.sample_weight)
    request = replace(request, inputs=0) if described.all_labels else request
    if not isinstance(source, TableSamples):
        scope = replace(scope, files=without_paired_files(scope.files, request.fields))
    id_field = None if described.id is None else as_field(described.id)
    survey = Discovery(scanner, scope, tolerant=described.tolerant, ragged=described.ragged)
    findings = survey.run(request if id_field is None else request.plus_input(id_field), described.layout)
    draft = _SelectionBuilder(findings, described.tolerant)
    if isinstance(source, TableSamples):
        draft.keep_lines(source)
    if id_field is not None:
        draft.take_ids(id_field, workshop)
    frame = draft.findings.frame
    return draft.finished(
        Selection(bind(draft.findings, request, workshop.lister(frame, frame.population)), frame.population)
    )


class _SelectionBuilder:
    """What is learnt of single samples, once the shards are known."""

    def __init__(self, findings: DiscoveryResult, tolerant: bool) -> None:
        self.findings = findings
        self._tolerant = tolerant
        self._order: Any = None
        self._faults: list[Fault] = []
        self._dropped = RangeSet.between([], [])

    def keep_lines(self, lines: TableSamples) -> None:
        frame, self._order, faults = lines.applied_to(self.findings.frame)
        self.findings = self.findings._replace(frame=frame)
        self._note(faults)
        if not len(frame.population):
            raise error_for(faults[0])

    def take_ids(self, field: Field, workshop: FieldReader) -> None:
        frame = self.findings.frame
        if frame.numbering.windows is not None or not (frame.numbering.whole or frame.numbering.has_rows):
            raise ConfigError("Windows and patches are named by their place, so they take no id=.")
        base = bind(self.findings, request_fields(field), workshop.lister(frame, frame.population))
        ids = np.array(as_keys(workshop.read(Selection(base, frame.population)), "id"))
        _, first, which, counts = np.unique(ids, return_index=True, return_inverse=True, return_counts=True)
        repeats = np.flatnonzero(counts[which] > 1)
        numbers, name = frame.population.at(repeats), field._place.name
        twins = np.flatnonzero(first[which] != np.arange(len(ids)))[:MOST_LISTED]
        others = frame.ids(frame.population.at(first[which[twins]]))
        self._note(
            [
                frame.fault(
                    number, name, f"its id, {str(ids[twin])!r}, is also that of {other!r}, and ids must be unique"
                )
                for twin, number, other in zip(twins, frame.population.at(twins).tolist(), others, strict=True)
            ]
        )
        self._dropped = RangeSet.of(numbers)  # There is no telling which of them a table means.
        given = TableSource.of(name, ids, np.zeros(len(ids), bool), np.arange(len(ids)), frame.population)
        self.findings = self.findings._replace(frame=replace(frame, given_ids=given))

    def finished(self, selection: Selection) -> Selection:
        frame, lacking = self.findings.frame, self.findings.unlabelled
        keys = frame.keys() if lacking else []
        left_out = frame.left_out | {keys[shard]: lacking[shard] for shard in sorted(lacking)}
        dropped, unlabelled = self._dropped, frame.samples_of(sorted(lacking)) & selection.runs
        label_faults = set(lacking.values())
        for runs, describe, is_input in without_values(selection.base):
            runs = (runs & selection.runs) - dropped - unlabelled if not is_input else (runs & selection.runs) - dropped
            faults = [describe(number) for number in runs.at(np.arange(min(len(runs), MOST_LISTED))).tolist()]
            self._note(faults)
            label_faults.update(() if is_input else faults)
            dropped, unlabelled = (dropped | runs, unlabelled) if is_input else (dropped, unlabelled | runs)
        whole = len(selection)
        selection = (selection if self._order is None else selection.of(self._order)).minus(dropped | unlabelled)
        faults = [*left_out.values(), *self._faults]
        if not len(selection) and (selection.base.inputs or not len(unlabelled)):
            raise error_for(faults[-1] if self._faults else faults[0], preface="No sample has all of its fields. ")
        if faults:
            what = "groups" if frame.naming.scope.has_groups else f"of {len(frame.naming.scope.files):,} files"
            counts = [f"{len(left_out):,} {what}"] if left_out else []
            counts += [f"{max(whole - len(selection), len(self._faults)):,} samples"] if self._faults else []
            listed = "".join(f"\n  {fault}" for fault in faults[:_LOGGED_FAULTS])
            logger.warning("Leaving out %s, which stats.errors lists:%s", " and ".join(counts), listed)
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
