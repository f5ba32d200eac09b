"""Building a `Selection` from a user's description: scanning the files, binding the fields, leaving out faults."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace

import numpy as np

from tensorgen.api.field_reader import FieldReader, without_values
from tensorgen.discovery.bind import bind
from tensorgen.discovery.discover import Discovery, DiscoveryResult
from tensorgen.discovery.requested import Fields, request_fields
from tensorgen.discovery.scanned_datasets import without_paired_files
from tensorgen.discovery.table_fields import key_batches
from tensorgen.discovery.table_samples import TableSamples
from tensorgen.errors import ConfigError, Message
from tensorgen.faults import Cause, Fault, FaultKind, error_for
from tensorgen.fields.field import Field, as_field
from tensorgen.pipeline.stats import MOST_LISTED
from tensorgen.samples.file_set import FileSet
from tensorgen.samples.layouts import Layout, parent_group
from tensorgen.samples.range_set import RangeSet
from tensorgen.samples.sample_index import GivenIds
from tensorgen.samples.selection import Selection
from tensorgen.tables.known_ids import HashedIds, decode, encode_all, steps
from tensorgen.util.arrays import Integers

logger = logging.getLogger("tensorgen")

_LOGGED_FAULTS = 5
# Text takes four bytes a character as it is read, so ids are read a part at a time.
_IDS_A_READ = 1 << 18


@dataclass(frozen=True)
class SamplesSpec:
    """A user's description of some samples, before any file is scanned.

    `Samples`, `Loader` and the commands each make one from their arguments, for `build_selection`.
    """

    #: The files, or a table's lines.
    files: list[str] | TableSamples
    inputs: Fields | None
    outputs: Fields | None
    sample_weight: Fields | None
    layout: Layout
    #: Where each sample's id is stored, if it does not follow from its file and row.
    id: str | Field | None
    #: Whether faulty files and samples are left out. Otherwise the first one raises.
    tolerant: bool
    #: Whether samples may differ in shape, since something will make them alike.
    ragged: bool = False
    #: Whether every field counts as an output, so that a sample which lacks some is kept among the unlabelled.
    all_outputs: bool = False


def build_selection(spec: SamplesSpec, field_reader: FieldReader) -> Selection:
    """Scan the files that `spec` describes, and select every sample that has all its fields."""
    files, inputs, outputs = spec.files, spec.inputs, spec.outputs
    file_set = files.file_set if isinstance(files, TableSamples) else FileSet(files, parent_group(spec.layout))
    scanner = field_reader.scanner(None if file_set.has_groups else len(file_set.files))
    if inputs is None:
        inputs, outputs = Discovery(scanner, file_set, tolerant=spec.tolerant, ragged=False).infer_fields()
    request = request_fields(inputs, outputs, spec.sample_weight)
    if spec.all_outputs:
        request = replace(request, input_count=0)
    if not isinstance(files, TableSamples):
        file_set = replace(file_set, files=without_paired_files(file_set.files, request.with_masks))
    id_field = None if spec.id is None else as_field(spec.id)
    discovery = Discovery(scanner, file_set, tolerant=spec.tolerant, ragged=spec.ragged)
    discovered = discovery.run(request if id_field is None else request.plus_input(id_field), spec.layout)
    builder = _SelectionBuilder(discovered, spec.tolerant)
    if isinstance(files, TableSamples):
        builder.keep_lines(files)
    if id_field is not None:
        builder.take_ids(id_field, field_reader)
    sample_index = builder.discovered.sample_index
    sample_set = bind(builder.discovered, request, field_reader.table_joiner(sample_index, sample_index.population))
    return builder.finished(Selection(sample_set, sample_index.population))


class _SelectionBuilder:
    """The second half of `build_selection`: once the shards are known, it settles which single samples are kept.

    It applies a table's lines and the user's ids, and collects the faults of the samples that must be left out.
    """

    def __init__(self, discovered: DiscoveryResult, tolerant: bool) -> None:
        self.discovered = discovered
        self._tolerant = tolerant
        self._faults: list[Fault] = []
        #: The samples whose ids are not unique.
        self._dropped = RangeSet.between([], [])

    def keep_lines(self, lines: TableSamples) -> None:
        """Keep only the samples that a table's lines name."""
        sample_index, faults = lines.applied_to(self.discovered.sample_index)
        self.discovered = self.discovered._replace(sample_index=sample_index)
        self._note(faults)
        if not len(sample_index.population):
            raise error_for(faults[0])

    def take_ids(self, field: Field, field_reader: FieldReader) -> None:
        """Read each sample's id from `field`. Samples that share an id are faulty, and all of them are left out."""
        sample_index = self.discovered.sample_index
        locator, population = sample_index.locator, sample_index.population
        if locator.windows is not None or not (locator.one_sample_per_shard or locator.has_rows):
            raise ConfigError("The ids of windows and patches follow from their position in a file, so leave out id=.")
        sample_set = bind(self.discovered, request_fields(field), field_reader.table_joiner(sample_index, population))
        parts = (
            Selection(sample_set, RangeSet.of(population.at(part))) for part in steps(len(population), _IDS_A_READ)
        )
        batches = (batch for part in parts for batch in key_batches(field_reader.read(part), "id"))
        given_ids = GivenIds(field._source_spec.name, encode_all(batches, len(population)))
        self._drop_shared_ids(given_ids)
        self.discovered = self.discovered._replace(sample_index=replace(sample_index, given_ids=given_ids))

    def _drop_shared_ids(self, given_ids: GivenIds) -> None:
        """Leave out the samples that share an id. The first goes too, since there is no telling which a table means."""
        sample_index = self.discovered.sample_index
        population = sample_index.population
        sharing = np.unique(np.concatenate(HashedIds.of_encoded(given_ids.encoded).repeated))
        ids = given_ids.encoded[sharing]
        _, firsts, distinct_index = np.unique(ids, return_index=True, return_inverse=True)
        first_with_id = firsts[distinct_index]
        duplicates = np.flatnonzero(first_with_id != np.arange(len(ids)))[:MOST_LISTED]
        numbers = population.at(sharing)
        originals = sample_index.ids(numbers[first_with_id[duplicates]])
        faults = []
        for name, number, original in zip(
            decode(ids[duplicates]), numbers[duplicates].tolist(), originals, strict=True
        ):
            problem = f"its id, {name!r}, is also that of {original!r}, and ids must be unique"
            faults.append(sample_index.fault(number, given_ids.name, Cause(FaultKind.VALUE, problem)))
        self._note(faults)
        self._dropped = RangeSet.of(numbers)

    def finished(self, selection: Selection) -> Selection:
        """Return `selection` without its faulty samples, and with the record of why each was left out.

        Samples that lack only an output are kept apart as unlabelled, since they can still be predicted.
        """
        sample_index = self.discovered.sample_index
        unlabelled_shards = self.discovered.unlabelled
        keys = sample_index.keys() if unlabelled_shards else []
        left_out = sample_index.left_out | {
            keys[shard]: unlabelled_shards[shard] for shard in sorted(unlabelled_shards)
        }
        dropped = self._dropped
        unlabelled = sample_index.samples_reading(sorted(unlabelled_shards)) & selection.numbers
        label_faults = set(unlabelled_shards.values())
        for without_value, fault_of, is_input in without_values(selection.sample_set):
            lacking = (without_value & selection.numbers) - dropped
            if not is_input:
                lacking = lacking - unlabelled
            faults = [fault_of(number) for number in lacking.at(np.arange(min(len(lacking), MOST_LISTED))).tolist()]
            self._note(faults)
            if is_input:
                dropped = dropped | lacking
            else:
                unlabelled = unlabelled | lacking
                label_faults.update(faults)
        count_before = len(selection)
        if sample_index.table_rows is not None:
            selection = replace(selection, arrangement=_arrangement(sample_index.table_rows))
        if len(dropped) or len(unlabelled):
            selection = selection.minus(dropped | unlabelled)
        faults = [*left_out.values(), *self._faults]
        if not len(selection) and (selection.sample_set.input_count or not len(unlabelled)):
            raise error_for(faults[-1] if self._faults else faults[0], preface="No sample has all of its fields. ")
        if faults:
            self._warn(faults, len(left_out), count_before - len(selection))
        return replace(
            selection,
            unlabelled=unlabelled - dropped,
            left_out=left_out,
            excluded=tuple(self._faults[:MOST_LISTED]),
            unlabelled_faults=frozenset(label_faults),
        )

    def _warn(self, faults: list[Fault], shard_count: int, sample_count: int) -> None:
        """Log how many shards and samples are left out, and the first few faults."""
        file_set = self.discovered.sample_index.id_names.file_set
        counts = []
        if shard_count:
            shards = "groups" if file_set.has_groups else f"of {len(file_set.files):,} files"
            counts.append(f"{shard_count:,} {shards}")
        if self._faults:
            counts.append(f"{max(sample_count, len(self._faults)):,} samples")
        listed = "".join(f"\n  {fault}" for fault in faults[:_LOGGED_FAULTS])
        start = f"Leaving out {' and '.join(counts)}, which"
        logger.warning(Message(f"{start} stats.errors lists:{listed}", f"{start} `tensorgen check` lists:{listed}"))

    def _note(self, faults: list[Fault]) -> None:
        """Record the faults of single samples, or raise the first unless faults are tolerated."""
        if faults and not self._tolerant:
            raise error_for(faults[0])
        self._faults += faults


def _arrangement(table_rows: Integers) -> Integers | None:
    """The arrangement that puts samples in the order of their rows in a table."""
    return None if (table_rows[1:] > table_rows[:-1]).all() else np.argsort(table_rows)
