"""The warning for files that are joined into one series, though their times show that they do not follow each other."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

import numpy as np

from tensorgen.discovery.requested import DatasetAccess
from tensorgen.discovery.scanner import Scanner
from tensorgen.hdf5.catalog import Catalog, Role
from tensorgen.hdf5.index import DatasetIndex, DatasetKey
from tensorgen.hdf5.sample_slice import SampleSlice
from tensorgen.samples.file_set import FileSet
from tensorgen.samples.sample_index import SampleIndex
from tensorgen.util.arrays import Floats
from tensorgen.util.string_arrays import as_text

_SECONDS = {
    "nanosecond": 1e-9,
    "microsecond": 1e-6,
    "millisecond": 1e-3,
    "second": 1,
    "minute": 60,
    "hour": 3600,
    "day": 86400,
}
_UNITS = re.compile(rf"({'|'.join(_SECONDS)})s? since (.+)")
_DATE = re.compile(r"(\d{4})-(\d\d?)-(\d\d?)(?:[ T](\d\d?):(\d\d?)(?::(\d\d?)(?:\.0*)?)?)? ?(?:Z|UTC|\+00:00)?")
_GREGORIAN = "", "standard", "gregorian", "proleptic_gregorian"
# Before this year, the standard calendar is the Julian one.
_FIRST_GREGORIAN_YEAR = 1583
# A step so many times as long as the others is a gap. Months differ by less, and one lost step makes twice the length.
_GAP = 1.5
# The times of a longer series would take too much memory.
_MOST_ROWS = 1 << 24


class _FileTimes(NamedTuple):
    """The time of each row of one file."""

    seconds: Floats
    #: What they count from. Times with different origins cannot be compared.
    origin: str


def warn_of_jumps_in_time(
    scanner: Scanner, sample_index: SampleIndex, sample_slices: Mapping[DatasetAccess, SampleSlice]
) -> None:
    """Warn if a series' time coordinate, in the units of the CF conventions, goes back or skips between two files."""
    locator, paths = sample_index.locator, sample_index.shards.paths
    if not locator.crosses_shards or len(paths) < 2 or locator.row_starts[-1] > _MOST_ROWS:
        return
    catalog = scanner.catalog(paths[0])
    names = [access.key.path for access, each in sample_slices.items() if each.axis == 0 and access.file_rule is None]
    coordinate = _first_coordinate(catalog, names) if isinstance(catalog, Catalog) else None
    if coordinate is None:
        return
    times = _scan_times(scanner, paths, coordinate)
    shards = np.arange(len(paths))
    # The series is broken already where a faulty file was left out.
    continuing = np.flatnonzero(locator.episode_ends(shards, np.zeros_like(shards))[0] < 0).tolist()
    pairs = [(paths[shard - 1], paths[shard]) for shard in continuing]
    steps = {
        (earlier, later): times[later].seconds[0] - times[earlier].seconds[-1]
        for earlier, later in pairs
        if _are_comparable(times.get(earlier), times.get(later))
    }
    if not steps:
        return
    inner_steps = {path: np.diff(each.seconds) for path, each in times.items()}
    usual = np.median(np.concatenate([*inner_steps.values(), np.abs(list(steps.values()))]))
    backward = [pair for pair, step in steps.items() if step <= 0]
    gaps = [pair for pair, step in steps.items() if step > _GAP * max(inner_steps[p].max(initial=usual) for p in pair)]
    if backward:
        earlier, later = backward[0]
        sample_index.warn_once(
            f"across_files joins {later} to the end of {earlier}, but by {coordinate!r} it does not begin after that "
            "ends. Pass a list of the files in order of time or, if each is a run of its own, leave out across_files."
        )
    elif gaps:
        earlier, later = gaps[0]
        sample_index.warn_once(
            f"By {coordinate!r}, {later} begins {steps[earlier, later] / usual:,.1f} steps after the last row of "
            f"{earlier}, and across_files makes windows over that gap. Add the files that are missing, or give each "
            "unbroken stretch its own Samples and mix those."
        )


def _first_coordinate(catalog: Catalog, names: list[str]) -> str | None:
    """The path of the coordinate variable of the first axis, for the first of these datasets that has one."""
    first_dimensions = {entry.name: entry.first_dimension for entry in catalog.stored}
    coordinates = {entry.name for entry in catalog.stored if entry.role is Role.DIMENSION}
    for name in filter(first_dimensions.get, names):
        groups = name.split("/")[:-1]
        for depth in range(len(groups), -1, -1):  # A dimension lies in its variable's group, or in one above.
            if (path := posixpath.join(*groups[:depth], first_dimensions[name])) in coordinates:
                return path
    return None


def _scan_times(scanner: Scanner, paths: list[str], coordinate: str) -> dict[str, _FileTimes]:
    """The times of each file in which the coordinate has units of time, and rises from row to row."""
    attributes = (DatasetKey(coordinate, attribute=name) for name in ("units", "calendar"))
    keys = DatasetKey(coordinate, inline=True), *attributes
    index = scanner.scan(FileSet(paths), keys).shards
    numbers, units, calendars = (index.datasets[key] for key in keys)
    times = {}
    for shard, path in enumerate(index.paths):
        stored, unit = numbers.format_of(shard), _UNITS.fullmatch(_text(units, shard))
        if unit is None or stored.fault or stored.dtype.kind not in "iuf" or len(stored.shape) != 1:
            continue
        start, origin = _origin(unit[2], _text(calendars, shard).lower())
        seconds = start + numbers.inline_values(shard).astype(np.float64) * _SECONDS[unit[1]]
        if len(seconds) and np.isfinite(seconds).all() and (np.diff(seconds) > 0).all():
            times[path] = _FileTimes(seconds, origin)
    return times


def _origin(date: str, calendar: str) -> tuple[float, str]:
    """The date that a file counts from, in seconds after an origin, which is 1970 for any plain Gregorian date."""
    found = _DATE.fullmatch(date)
    if found is None or calendar not in _GREGORIAN or int(found[1]) < _FIRST_GREGORIAN_YEAR:
        return 0, f"{date} {calendar}"
    year, month, day, hour, minute, second = map(int, found.groups("0"))
    try:
        return (datetime(year, month, day, hour, minute, second) - datetime(1970, 1, 1)).total_seconds(), "1970"
    except ValueError:
        return 0, f"{date} {calendar}"


def _are_comparable(one: _FileTimes | None, other: _FileTimes | None) -> bool:
    return one is not None and other is not None and one.origin == other.origin


def _text(attribute: DatasetIndex, shard: int) -> str:
    """An attribute in one shard, or "" unless it is one string."""
    if attribute.format_of(shard).fault:
        return ""
    value = attribute.inline_values(shard)
    return str(as_text(value).item()).strip() if value.size == 1 and value.dtype.kind in "SU" else ""
