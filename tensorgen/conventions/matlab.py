"""MATLAB 7.3 files: text, complex numbers, and the variables whose stored values are not their contents.

MATLAB lists axes in the opposite order to HDF5, so a matrix of n strings of length m has the shape (m, n) here.
"""

from __future__ import annotations

import posixpath
from typing import Any

import h5py
import numpy as np

from tensorgen.conventions.base import Binding, Convention, MeaningRequest
from tensorgen.errors import ConfigError
from tensorgen.faults import READ_ERRORS, Cause, FaultKind, ReadError
from tensorgen.fields.array_spec import ArraySpec
from tensorgen.hdf5.meaning import FoundObject, Meaning, Recognised, text_attribute
from tensorgen.hdf5.sample_slice import SampleSlice
from tensorgen.samples.conversion import NO_RULE, Conversion
from tensorgen.samples.value_source import ValueSource
from tensorgen.util.arrays import Array, Integers, Shape

_CLASS = "MATLAB_class"
_NUMBERS = {"double", "single", "logical", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}
_SAVE_AGAIN = {"string": "char(...)", "datetime": "posixtime(...)", "table": "table2array(...)"}
_CELLS_LOOKED_AT = 16


class MatlabHandles(Convention):
    """The convention that refuses whatever only refers to its contents: objects, functions, cells and empty arrays."""

    name = "MATLAB handle"

    def recognise(self, found: FoundObject) -> Recognised | None:
        holds_references = found.is_dataset and h5py.check_ref_dtype(found.dtype) is not None
        if _CLASS not in found.attributes and not (holds_references and _is_field_of_struct(found)):
            return None
        matlab_class = found.text(_CLASS)
        if "MATLAB_empty" in found.attributes and np.any(found.opened.attrs["MATLAB_empty"]):
            problem = "it is an empty MATLAB array, of which only the shape is stored"
            raise ReadError(Cause(FaultKind.ABSENT, problem))
        if "MATLAB_sparse" in found.attributes:
            problem = "it is a sparse MATLAB matrix, which is not read"
            raise ReadError(Cause(FaultKind.UNREADABLE, problem, "In MATLAB, save full(...) of it"))
        if matlab_class == "function_handle" or "MATLAB_object_decode" in found.attributes:
            problem = f"it is only the handle of a MATLAB {matlab_class}, whose contents MATLAB alone can read"
            plain = _SAVE_AGAIN.get(matlab_class or "", "the numbers or the char array")
            raise ReadError(Cause(FaultKind.UNREADABLE, problem, f"In MATLAB, save {plain} of it"))
        if holds_references:
            what = "a MATLAB cell array" if matlab_class else "a field of a MATLAB struct array"
            problem = f"it is {what}, which holds references to its cells"
            raise ReadError(Cause(FaultKind.VALUE, f"{problem}. {_how_to_read_cells(found)}"))
        return None

    def source(self, binding: Binding) -> ValueSource | None:
        return None


class MatlabText(Convention):
    """The convention for char arrays, which are stored as numbers. `dtype=str` or named classes ask for their text."""

    name = "MATLAB text"

    def recognise(self, found: FoundObject) -> Recognised | None:
        if found.is_dataset and found.text(_CLASS) == "char" and found.opened.dtype.kind == "u":
            return Recognised(Meaning.of(self.name)) if found.opened.ndim > 1 else None
        return None

    def gives_one_shape(self, request: MeaningRequest) -> bool:
        is_text = request.dtype is not None and request.dtype.kind == "U"
        return request.decode is None and (is_text or isinstance((request.classes or [0])[0], str))

    def source(self, binding: Binding) -> ValueSource | None:
        request, name, meanings = binding.request, binding.key.name(), binding.meanings(self)
        if not self.gives_one_shape(request):
            if request.decode is None and request.dtype is None and request.classes is None:
                binding.warn_with_others(
                    f"{name!r} is MATLAB text, and is delivered as the codes of its characters.",
                    "For the text, pass dtype=str, or names as classes=. If the codes are meant, pass decode=False.",
                )
            return None
        if None in meanings.details:
            where = meanings.examples[meanings.details.index(None)]
            raise ConfigError(f"{name!r} is read as MATLAB text, but in {where} it is not text.")
        stored = binding.stored_source(whole_rows=True)
        formats, sample_slice = binding.dataset_index.formats, stored.datasets[0].sample_slice
        shapes = [each.shape for each in formats if not each.fault]
        axes = {_axis_of_characters(name, shape, sample_slice) for shape in shapes}
        if len(axes) > 1:
            raise ConfigError(f"The MATLAB text {name!r} differs among the files in its number of axes.")
        return stored.converted(JoinCharacters(axes.pop(), shapes, sample_slice, meanings.of_shard, request))


class JoinCharacters(Conversion):
    """The conversion from character codes to strings.

    Args:
        axis: The axis of a row, counted from its end, that each string runs along. None if each is one character.
        shapes: Those of the dataset, across the shards.
    """

    def __init__(
        self,
        axis: int | None,
        shapes: list[Shape],
        sample_slice: SampleSlice,
        rule_of_shard: Integers,
        request: MeaningRequest,
    ) -> None:
        self._axis = axis
        # MATLAB fills up the shorter rows of a char matrix with blanks.
        self._strips_blanks = request.classes is not None and not any(str(n).endswith(" ") for n in request.classes)
        rows = [list(sample_slice.split(shape)[1]) for shape in shapes]
        longest = 1 if axis is None else max(row.pop(axis) for row in rows)
        # MATLAB has no array of fewer than two axes, so one string is stored as a matrix of one.
        self._is_one_string = all(row == [1] for row in rows)
        shape = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*rows, strict=True))
        row_spec = ArraySpec(() if self._is_one_string else shape, np.dtype((str, max(longest, 1))))
        super().__init__(row_spec, rule_of_shard, "MATLAB text")

    def convert(self, rule: int, rows: Array, out: Array | None) -> Array:
        codes = rows[..., np.newaxis] if self._axis is None else np.moveaxis(rows, self._axis, -1)
        codes = np.ascontiguousarray(codes, "<u4")
        if (codes > 0x10FFFF).any():
            raise ReadError(Cause(FaultKind.VALUE, f"it holds {codes.max()}, which is the code of no character"))
        text = codes.view(f"<U{codes.shape[-1]}")[..., 0]
        if ((codes >= 0xD800) & (codes < 0xE000)).any():  # UTF-16 has two codes for some characters.
            joined = [each.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for each in text.flat]
            text = np.array(joined).reshape(text.shape)
        if self._strips_blanks:
            text = np.char.rstrip(text, " ")
        strings: Array = text.astype(self.row_spec.dtype)
        return strings[..., 0] if self._is_one_string else strings


class MatlabComplex(Convention):
    """The convention for complex numbers, which are stored as records. A complex `dtype` asks for the numbers."""

    name = "MATLAB complex"

    def recognise(self, found: FoundObject) -> Recognised | None:
        is_complex = _CLASS in found.attributes and found.dtype is not None and found.dtype.names == ("real", "imag")
        return Recognised(Meaning.of(self.name)) if is_complex else None

    def source(self, binding: Binding) -> ValueSource | None:
        request = binding.request
        if request.member is not None or request.decode is not None:
            return None
        stored = binding.stored_source()
        records = stored.row_spec.dtype
        if records is None or records.names != ("real", "imag"):
            return None
        dtype = np.promote_types(records["real"], np.complex64)
        if request.dtype is not None and request.dtype.kind == "c":
            rules = np.where(binding.dataset_index.unreadable, NO_RULE, 0)
            return stored.converted(JoinParts(ArraySpec(stored.row_spec.shape, dtype), rules, "MATLAB complex"))
        if request.dtype is None:
            binding.warn_with_others(
                f"{binding.key.name()!r} holds MATLAB's complex numbers, and is delivered as records of two parts.",
                f'For the numbers, pass dtype="{dtype}", and for two channels, member=["real", "imag"]. '
                "If the records are meant, pass decode=False.",
            )
        return None


class JoinParts(Conversion):
    """The conversion from records of a real and an imaginary part to complex numbers."""

    def convert(self, rule: int, rows: Array, out: Array | None) -> Array:
        out = np.empty(rows.shape, self.row_spec.dtype) if out is None else out
        out.real, out.imag = rows["real"], rows["imag"]
        return out


def _axis_of_characters(name: str, shape: Shape, sample_slice: SampleSlice) -> int | None:
    """The axis of a row, counted from its end, along which MATLAB's strings run. None if each has one character."""
    if sample_slice.patch:
        raise ConfigError(f"{name!r} is MATLAB text, which has no patches. Pass axis=None for it.")
    if sample_slice.axis is None:
        return -2
    axis = sample_slice.axis % len(shape) - len(shape)
    if axis != -2:
        return -1 if axis == -1 else -2
    if shape[-1] == 1:
        return None
    raise ConfigError(
        f"{name!r} is MATLAB text of shape {shape}, whose axis {len(shape) - 2} runs along each string. "
        f"If each of its {shape[-1]:,} strings belongs to a sample, pass axis={len(shape) - 1}."
    )


def _is_field_of_struct(found: FoundObject) -> bool:
    return text_attribute(found.at(".."), _CLASS) == "struct"


def _how_to_read_cells(found: FoundObject) -> str:
    """The words of a refusal that show a `read` for the cells of a dataset of references."""
    references = found.opened
    classes = _classes_of_cells(references)
    if classes == {"char"}:
        contents = "cell[()].T.tobytes().decode(f'utf-{8 * cell.dtype.itemsize}')"
    elif classes <= _NUMBERS:
        contents = "cell[()]"
    else:
        return f"Those are of the classes {', '.join(sorted(classes))}. In MATLAB, save the arrays in them instead"
    name = posixpath.relpath(f"/{found.path}", f"/{found.shard}")

    def function(parameters: str, index: list[str]) -> str:
        cell = f"file[file[{name!r}][{', '.join(index)}]]"
        return f"Field(read=lambda {parameters}: None if 'MATLAB_empty' in (cell := {cell}).attrs else {contents})"

    first = ["0"] * references.ndim
    long_axes = [axis for axis, size in enumerate(references.shape) if size > 1]
    if not long_axes:
        return f"For its one cell, pass\n  {function('file', first)}"
    by_row = ["row" if axis == long_axes[0] else "0" for axis in range(references.ndim)]
    others = " It has other cells too, at other indices." if long_axes[1:] else ""
    return (
        f"Where another field gives the rows, and each has a cell, pass\n  {function('file, row', by_row)}\n"
        f"Where the file is one sample, its first cell is\n  {function('file', first)}\n"
        f"Add shape= if the cells differ in shape, and missing= if some are empty.{others}".removesuffix(".")
    )


def _classes_of_cells(references: Any) -> set[str]:
    """The MATLAB classes of the first few cells that are not empty."""
    corner = references[tuple(slice(_CELLS_LOOKED_AT) for _ in references.shape)]
    try:
        cells = [references.file[reference] for reference in np.ravel(corner)[:_CELLS_LOOKED_AT]]
    except READ_ERRORS:
        return {"unknown"}
    return {
        "sparse" if "MATLAB_sparse" in cell.attrs else text_attribute(cell, _CLASS) or "unknown"
        for cell in cells
        if "MATLAB_empty" not in cell.attrs
    }
