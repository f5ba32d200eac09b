"""The inventory: a listing of all that some HDF5 files hold. `inventory_job` makes it.

A group whose children are alike, as samples or episodes are, is *folded*: they are listed as one child, shown as `*`.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorgen.faults import Fault
from tensorgen.hdf5.meaning import Meaning
from tensorgen.tools.attributes import AttributeValue
from tensorgen.tools.file_formats import FileFormat
from tensorgen.tools.interpretation import Interpretation, Purpose
from tensorgen.util.arrays import Shape

#: The path of a group or a dataset within a file, as its steps.
Name = tuple[str, ...]
#: The step of a name that stands for each child of a folded group. HDF5's own names cannot be empty.
EACH = ""


class DatasetVariant(NamedTuple):
    """The shape, type, chunks and filters of a dataset in one file or group. One name may have several variants."""

    #: None for a dataset with no values at all.
    shape: Shape | None
    #: NumPy's name for the type, or a word such as "text" or "records".
    dtype: str
    chunks: Shape | None
    #: As in "shuffle+gzip". Without filters it is empty, or "virtual" for a virtual dataset.
    filters: str
    #: The names of an enum's values.
    enum: tuple[tuple[str, int], ...] = ()


@dataclass
class DatasetSummary:
    """An inventory's entry for one name: what the datasets of that name are like, over all files and folded groups."""

    #: How many datasets have each variant, and the first file that has it.
    variants: Counter[DatasetVariant] = field(default_factory=Counter)
    examples: dict[DatasetVariant, str] = field(default_factory=dict)
    #: The files that have it, each with the length of its first axis there, or None if it has none.
    files: dict[str, int | None] = field(default_factory=dict)
    #: Bytes before and after compression. In a folded group, they are scaled up from the children looked at.
    size: float = 0
    stored_size: float = 0
    #: The attributes that all of its datasets have, with one value.
    constants: dict[str, AttributeValue] = field(default_factory=dict)
    #: By file, how many chunks were never written. A contiguous dataset counts as one.
    unwritten: Counter[str] = field(default_factory=Counter)
    #: What its datasets stand for, each with the first file that says so.
    interpretations: dict[Interpretation, str] = field(default_factory=dict)

    @property
    def interpretation(self) -> Interpretation:
        """The first interpretation."""
        return next(iter(self.interpretations), Interpretation())

    @property
    def purpose(self) -> Purpose:
        return self.interpretation.purpose

    def details(self, *conventions: str) -> list[tuple[dict[str, Any], str]]:
        """Return what these conventions have noted of it: each distinct meaning, with its first file."""
        paths: dict[Meaning, str] = {}
        for interpretation, path in self.interpretations.items():
            if interpretation.meaning is not None and interpretation.meaning.convention in conventions:
                paths.setdefault(interpretation.meaning, path)
        return [(meaning.details(), path) for meaning, path in paths.items()]

    @property
    def usual(self) -> DatasetVariant:
        """The commonest variant."""
        return self.variants.most_common(1)[0][0]

    def add(self, other: DatasetSummary) -> None:
        """Merge in the summary of the same name in other files."""
        self.variants.update(other.variants)
        for variant, path in other.examples.items():
            self.examples.setdefault(variant, path)
        for interpretation, path in other.interpretations.items():
            self.interpretations.setdefault(interpretation, path)
        self.files |= other.files
        self.size += other.size
        self.stored_size += other.stored_size
        self.constants = {name: value for name, value in self.constants.items() if other.constants.get(name) == value}
        self.unwritten.update(other.unwritten)


@dataclass
class Inventory:
    """A listing of the datasets, groups and attributes of some files.

    Workers make one for each file, and `take_inventory` merges them. The commands describe the files from it, and guess
    the samples where the user has named no fields.
    """

    datasets: dict[Name, DatasetSummary] = field(default_factory=dict)
    #: What a field reads as one, though it lies in several of `datasets`: a sparse matrix, a categorical, and so on.
    composites: dict[Name, DatasetSummary] = field(default_factory=dict)
    #: How many files have each format. Those that are plain HDF5 are not counted.
    formats: Counter[FileFormat] = field(default_factory=Counter)
    #: For each folded group: how many children it has, and how many of them were looked at.
    children: Counter[Name] = field(default_factory=Counter)
    looked_at: Counter[Name] = field(default_factory=Counter)
    #: The groups whose children are listed by name.
    unfolded: set[Name] = field(default_factory=set)
    #: The groups that `tensorgen repack` marked as holding samples.
    marked: set[Name] = field(default_factory=set)
    #: Each attribute, as the name of the group or the dataset that has it, and its own.
    attributes: set[tuple[Name, str]] = field(default_factory=set)
    #: The files that could be opened.
    files: list[str] = field(default_factory=list)
    #: The files that could not, whose faults name no dataset, and what could not be listed within the others.
    faults: list[Fault] = field(default_factory=list)

    @property
    def file_format(self) -> FileFormat | None:
        """The format that at least half of the files have."""
        return next((each for each, count in self.formats.most_common(1) if 2 * count >= len(self.files)), None)

    def add(self, other: Inventory) -> None:
        """Merge in the inventory of other files. Its summaries are taken over, not copied."""
        for ours, theirs in (self.datasets, other.datasets), (self.composites, other.composites):
            for name, summary in theirs.items():
                if name in ours:
                    ours[name].add(summary)
                else:
                    ours[name] = summary
        self.formats.update(other.formats)
        self.children.update(other.children)
        self.looked_at.update(other.looked_at)
        self.unfolded |= other.unfolded
        self.marked |= other.marked
        self.attributes |= other.attributes
        self.files += other.files
        self.faults += other.faults


@dataclass(frozen=True)
class WalkLimits:
    """The settings of an inventory: how much of each file to look at, and which groups to fold."""

    #: Whether to look at every child of a folded group, and not only at an even spread of them.
    thorough: bool = False
    #: These groups are folded, whatever their children look like.
    always_folded: frozenset[Name] = frozenset()
    #: Whether a sample is known to be a row or a file. A group is then folded only if it has very many children.
    flat: bool = False
    #: If given, nothing is listed but these datasets and the groups above them.
    only: frozenset[Name] | None = None


def name_of(path: str) -> Name:
    """Split an HDF5 path into its steps."""
    return tuple(step for step in path.split("/") if step not in ("", "."))


def shown(name: Name) -> str:
    """Return a name as reports show it, such as `episodes/*/reward`."""
    return "/".join(step or "*" for step in name)


def attribute_shown(holder: Name, attribute: str) -> str:
    """Return an attribute as reports show it: `holder@attribute`, or only its own name if it is the file's."""
    return f"{shown(holder)}@{attribute}" if holder else attribute
