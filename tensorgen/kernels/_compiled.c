/* The compiled kernels as a Python module: each function checks its buffers and bounds, and runs a loop of a header.
 *
 * twins.py documents the functions, and gives the same bytes with NumPy. A target must not overlap its source.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "copying.h"
#include "formats.h"
#include "seeding.h"
#include "sparse.h"
#include "standardizing.h"

/* A buffer that is released when its variable goes out of scope. */
#define BUFFER __attribute__((cleanup(PyBuffer_Release))) Py_buffer

#define REQUIRE(condition)                                                                        \
    if (!(condition))                                                                             \
        return PyErr_Format(PyExc_ValueError, "A kernel was called without %s.", #condition)

/* Converters for "O&": a C-contiguous array with its shape and its format. */
static int readable(PyObject *array, Py_buffer *view) {
    return PyObject_GetBuffer(array, view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) == 0;
}

static int writable(PyObject *array, Py_buffer *view) {
    return PyObject_GetBuffer(array, view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | PyBUF_WRITABLE) == 0;
}

/* Whether the elements are native, aligned, of this size, and have one of these codes of the struct module. */
static int holds(const Py_buffer *view, const char *codes, Py_ssize_t size) {
    return view->itemsize == size && strlen(view->format) == 1 && strchr(codes, view->format[0]) &&
           (!view->len || (uintptr_t)view->buf % size == 0);
}

static int holds_int64(const Py_buffer *view) { return holds(view, "lq", 8); }

static int lies_within(int64_t offset, int64_t size, int64_t room) {
    return offset >= 0 && size >= 0 && size <= room && offset <= room - size;
}

/* The bytes of the memoryview `sources[number]`. They stay valid until Python code runs. */
static int find_source(PyObject *sources, int64_t number, const byte **start, int64_t *size) {
    PyObject *key = PyLong_FromLongLong(number), *source = key ? PyDict_GetItemWithError(sources, key) : NULL;
    Py_XDECREF(key);
    BUFFER view = {0};
    if (!source || !PyMemoryView_Check(source) || PyObject_GetBuffer(source, &view, PyBUF_SIMPLE) < 0)
        return 0;
    *start = view.buf;
    *size = view.len;
    return 1;
}

static void free_pointers(const byte ***pointers) { PyMem_Free(*pointers); }

static PyObject *py_gather(PyObject *module, PyObject *arguments) {
    PyObject *sources;
    BUFFER numbers = {0}, offsets = {0}, sizes = {0}, target = {0}, target_offsets = {0};
    if (!PyArg_ParseTuple(arguments, "O!O&O&O&O&O&", &PyDict_Type, &sources, readable, &numbers, readable, &offsets,
                          readable, &sizes, writable, &target, readable, &target_offsets))
        return NULL;
    REQUIRE(holds_int64(&numbers) && holds_int64(&offsets) && holds_int64(&sizes) && holds_int64(&target_offsets));
    REQUIRE(offsets.len == numbers.len && sizes.len == numbers.len && target_offsets.len == numbers.len);
    const int64_t *number = numbers.buf, *offset = offsets.buf, *size = sizes.buf, *target_offset = target_offsets.buf;
    int64_t count = numbers.len / 8, source_size = 0;
    const byte *source = NULL;
    __attribute__((cleanup(free_pointers))) const byte **starts = PyMem_Calloc(count, sizeof *starts);
    if (!starts)
        return PyErr_NoMemory();
    for (int64_t i = 0; i < count; i++) {
        if (!i || number[i] != number[i - 1])
            REQUIRE(find_source(sources, number[i], &source, &source_size));
        REQUIRE(lies_within(offset[i], size[i], source_size) && lies_within(target_offset[i], size[i], target.len));
        starts[i] = source + offset[i];
    }
    gather(starts, size, target.buf, target_offset, count);
    Py_RETURN_NONE;
}

static PyObject *py_scatter(PyObject *module, PyObject *arguments) {
    PyObject *source_array, *target_array;
    BUFFER source = {0}, target = {0};
    if (!PyArg_ParseTuple(arguments, "OO", &source_array, &target_array) ||
        PyObject_GetBuffer(source_array, &source, PyBUF_STRIDED_RO) < 0 ||
        PyObject_GetBuffer(target_array, &target, PyBUF_STRIDED) < 0)
        return NULL;
    REQUIRE(source.itemsize == target.itemsize && source.ndim == target.ndim && source.ndim <= MOST_AXES);
    for (int axis = 0; axis < source.ndim; axis++)
        REQUIRE(source.shape[axis] == target.shape[axis]);
    /* Last axes that are contiguous in both arrays become part of the element, and axes of size 1 are left out. */
    Scatter copy = {.element = source.itemsize};
    int axes = source.ndim, long_axes = 0;
    while (axes && (source.shape[axes - 1] == 1 ||
                    (source.strides[axes - 1] == copy.element && target.strides[axes - 1] == copy.element)))
        copy.element *= source.shape[--axes];
    for (int axis = 0; axis < axes; axis++)
        long_axes += source.shape[axis] != 1;
    while (copy.axes + long_axes < 2)
        copy.shape[copy.axes++] = 1;
    for (int axis = 0; axis < axes; axis++) {
        if (source.shape[axis] == 1)
            continue;
        copy.source_strides[copy.axes] = source.strides[axis];
        copy.target_strides[copy.axes] = target.strides[axis];
        copy.shape[copy.axes++] = source.shape[axis];
    }
    if (target.len)
        scatter(&copy, source.buf, target.buf);
    Py_RETURN_NONE;
}

static PyObject *py_unshuffle(PyObject *module, PyObject *arguments) {
    BUFFER source = {0}, target = {0};
    long long width;
    if (!PyArg_ParseTuple(arguments, "y*w*L", &source, &target, &width))
        return NULL;
    REQUIRE(width > 0 && source.len == target.len);
    unshuffle(source.buf, target.buf, source.len, width);
    Py_RETURN_NONE;
}

static PyObject *py_fletcher32(PyObject *module, PyObject *arguments) {
    BUFFER data = {0};
    uint32_t checksum;
    if (!PyArg_ParseTuple(arguments, "y*", &data))
        return NULL;
    fletcher32(data.buf, data.len, &checksum);
    return PyLong_FromUnsignedLong(checksum);
}

static PyObject *py_pick_members(PyObject *module, PyObject *arguments) {
    BUFFER records = {0}, offsets = {0}, target = {0};
    if (!PyArg_ParseTuple(arguments, "O&O&O&", readable, &records, readable, &offsets, writable, &target))
        return NULL;
    REQUIRE(holds(&records, "B", 1) && records.ndim == 2 && holds(&target, "B", 1) && target.ndim == 3);
    REQUIRE(holds_int64(&offsets) && target.shape[0] == records.shape[0] && target.shape[1] == offsets.len / 8);
    const int64_t *offset = offsets.buf;
    for (Py_ssize_t member = 0; member < target.shape[1]; member++)
        REQUIRE(lies_within(offset[member], target.shape[2], records.shape[1]));
    if (target.len)
        pick_members(records.buf, records.shape[0], records.shape[1], offset, target.shape[1], target.buf,
                     target.shape[2]);
    Py_RETURN_NONE;
}

static PyObject *py_crop_flip(PyObject *module, PyObject *arguments) {
    BUFFER source = {0}, starts = {0}, flips = {0}, target = {0};
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&", readable, &source, readable, &starts, readable, &flips, writable,
                          &target))
        return NULL;
    Crop crop = {.axes = source.ndim - 2};
    REQUIRE(holds(&source, "B", 1) && holds(&target, "B", 1) && holds_int64(&starts) && holds_int64(&flips));
    REQUIRE(crop.axes >= 1 && crop.axes <= MOST_AXES && target.ndim == source.ndim);
    int64_t count = source.shape[0];
    crop.element = source.shape[crop.axes + 1];
    REQUIRE(target.shape[0] == count && target.shape[crop.axes + 1] == crop.element);
    REQUIRE(starts.len / 8 == count * crop.axes && flips.len == starts.len);
    int64_t source_stride = crop.element, target_stride = crop.element;
    for (int axis = crop.axes - 1; axis >= 0; axis--) {
        crop.source_strides[axis] = source_stride;
        crop.target_strides[axis] = target_stride;
        source_stride *= crop.source_shape[axis] = source.shape[axis + 1];
        target_stride *= crop.target_shape[axis] = target.shape[axis + 1];
    }
    for (int64_t i = 0; i < count && target.len; i++) {
        crop.starts = (const int64_t *)starts.buf + i * crop.axes;
        crop.flips = (const int64_t *)flips.buf + i * crop.axes;
        const byte *sample = (const byte *)source.buf + i * source_stride;
        crop_flip(&crop, sample, (byte *)target.buf + i * target_stride);
    }
    Py_RETURN_NONE;
}

static const struct {
    const char *codes;
    Py_ssize_t size;
    int (*run)(const SparseRow *, void *);
} ROW_ADDERS[] = {
    {"bB", 1, add_row_8},    {"hH", 2, add_row_16},     {"iI", 4, add_row_32},
    {"lLqQ", 8, add_row_64}, {"f", 4, add_row_float32}, {"d", 8, add_row_float64},
};

/* Whether it has two axes, and each row is aligned and contiguous. */
static int has_rows(const Py_buffer *view) {
    return view->ndim == 2 && (view->shape[1] < 2 || view->strides[1] == view->itemsize) &&
           view->strides[0] % view->itemsize == 0;
}

static void free_bytes(byte **bytes) { PyMem_Free(*bytes); }

static PyObject *py_densify(PyObject *module, PyObject *arguments) {
    PyObject *values_array, *columns_array;
    BUFFER values = {0}, columns = {0}, lengths = {0}, targets = {0}, out = {0};
    if (!PyArg_ParseTuple(arguments, "OOO&O&O&", &values_array, &columns_array, readable, &lengths, readable, &targets,
                          writable, &out) ||
        PyObject_GetBuffer(values_array, &values, PyBUF_RECORDS_RO) < 0 ||
        PyObject_GetBuffer(columns_array, &columns, PyBUF_RECORDS_RO) < 0)
        return NULL;
    int (*add_row)(const SparseRow *, void *) = NULL;
    for (size_t i = 0; i < sizeof ROW_ADDERS / sizeof *ROW_ADDERS; i++)
        if (holds(&values, ROW_ADDERS[i].codes, ROW_ADDERS[i].size) && holds(&out, ROW_ADDERS[i].codes, values.itemsize))
            add_row = ROW_ADDERS[i].run;
    REQUIRE(add_row && (holds(&columns, "H", 2) || holds(&columns, "I", 4)));
    REQUIRE(holds_int64(&lengths) && holds_int64(&targets) && has_rows(&values) && has_rows(&columns) && out.ndim == 2);
    int64_t count = out.shape[0], row_size = out.shape[1] * out.itemsize;
    REQUIRE(values.shape[0] == count && columns.shape[0] == count && lengths.len / 8 == count);
    /* A large result is made a row at a time in the cache, and streamed from there. */
    __attribute__((cleanup(free_bytes))) byte *scratch = NULL;
    if (out.len >= LEAST_STREAMED_RESULT && row_size >= 4 * CACHE_LINE && !(scratch = PyMem_Malloc(row_size)))
        return PyErr_NoMemory();
    SparseRow row = {.column_size = columns.itemsize, .target_count = targets.len / 8, .width = out.shape[1]};
    row.targets = targets.len ? targets.buf : NULL;
    for (int64_t i = 0; i < count; i++) {
        row.length = ((const int64_t *)lengths.buf)[i];
        REQUIRE(lies_within(0, row.length, values.shape[1]) && row.length <= columns.shape[1]);
        row.values = (const byte *)values.buf + i * values.strides[0];
        row.columns = (const byte *)columns.buf + i * columns.strides[0];
        byte *target = (byte *)out.buf + i * row_size, *dense = scratch ? scratch : target;
        if (row_size)
            memset(dense, 0, row_size);
        REQUIRE(add_row(&row, dense));
        if (scratch)
            stream_range(target, scratch, row_size);
    }
    Py_RETURN_NONE;
}

static const struct {
    const char *code, *out_code;
    Py_ssize_t size, out_size;
    void (*run)(const Scaling *);
} STANDARDIZERS[] = {
    {"B", "f", 1, 4, standardize_uint8},   {"b", "f", 1, 4, standardize_int8},
    {"H", "f", 2, 4, standardize_uint16},  {"h", "f", 2, 4, standardize_int16},
    {"f", "f", 4, 4, standardize_float32}, {"i", "d", 4, 8, standardize_int32},
    {"d", "d", 8, 8, standardize_float64},
};

static PyObject *py_standardize(PyObject *module, PyObject *arguments) {
    BUFFER values = {0}, mean = {0}, deviation = {0}, out = {0};
    long long run;
    if (!PyArg_ParseTuple(arguments, "O&O&O&LO&", readable, &values, readable, &mean, readable, &deviation, &run,
                          writable, &out))
        return NULL;
    for (size_t i = 0; i < sizeof STANDARDIZERS / sizeof *STANDARDIZERS; i++) {
        const char *code = STANDARDIZERS[i].out_code;
        Py_ssize_t size = STANDARDIZERS[i].out_size;
        if (!holds(&values, STANDARDIZERS[i].code, STANDARDIZERS[i].size))
            continue;
        REQUIRE(holds(&out, code, size) && holds(&mean, code, size) && holds(&deviation, code, size));
        REQUIRE(run > 0 && mean.len > 0 && deviation.len == mean.len && out.len / size == values.len / values.itemsize);
        Scaling scaling = {values.buf, mean.buf, deviation.buf, out.buf, out.len / size, mean.len / size, run};
        Py_BEGIN_ALLOW_THREADS
        STANDARDIZERS[i].run(&scaling);
        Py_END_ALLOW_THREADS
        Py_RETURN_NONE;
    }
    return PyErr_Format(PyExc_ValueError, "No kernel standardizes elements of format %s.", values.format);
}

static PyObject *py_seed_words(PyObject *module, PyObject *arguments) {
    BUFFER entropy = {0}, out = {0};
    if (!PyArg_ParseTuple(arguments, "O&O&", readable, &entropy, writable, &out))
        return NULL;
    REQUIRE(holds(&entropy, "I", 4) && holds(&out, "I", 4));
    REQUIRE(entropy.ndim == 2 && out.ndim == 2 && out.shape[0] == entropy.shape[0]);
    for (Py_ssize_t i = 0; i < out.shape[0]; i++)
        seed_words((const uint32_t *)entropy.buf + i * entropy.shape[1], entropy.shape[1],
                   (uint32_t *)out.buf + i * out.shape[1], out.shape[1]);
    Py_RETURN_NONE;
}

static PyObject *py_twister_states(PyObject *module, PyObject *arguments) {
    BUFFER keys = {0}, out = {0};
    if (!PyArg_ParseTuple(arguments, "O&O&", readable, &keys, writable, &out))
        return NULL;
    REQUIRE(holds(&keys, "I", 4) && keys.ndim == 2 && keys.shape[1] == KEY_WORDS);
    REQUIRE(holds(&out, "I", 4) && out.ndim == 2 && out.shape[0] == keys.shape[0] && out.shape[1] == TWISTER_WORDS + 1);
    for (Py_ssize_t i = 0; i < out.shape[0]; i += LANES)
        twister_states((const uint32_t *)keys.buf + i * KEY_WORDS, Py_MIN(out.shape[0] - i, LANES),
                       (uint32_t *)out.buf + i * out.shape[1]);
    Py_RETURN_NONE;
}

static PyObject *py_heap_objects(PyObject *module, PyObject *arguments) {
    BUFFER data = {0}, found = {0};
    if (!PyArg_ParseTuple(arguments, "y*O&", &data, writable, &found))
        return NULL;
    REQUIRE(holds_int64(&found) && found.ndim == 2 && found.shape[1] == 3);
    return PyLong_FromLongLong(heap_objects(data.buf, data.len, found.buf, found.shape[0]));
}

#define FUNCTION(name) {#name, py_##name, METH_VARARGS, "See tensorgen.kernels.twins." #name "."}

static PyMethodDef FUNCTIONS[] = {
    FUNCTION(gather),       FUNCTION(scatter),        FUNCTION(unshuffle),    FUNCTION(fletcher32),
    FUNCTION(pick_members), FUNCTION(crop_flip),      FUNCTION(standardize),  FUNCTION(seed_words),
    FUNCTION(heap_objects), FUNCTION(twister_states), FUNCTION(densify),      {NULL},
};

static struct PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, "_compiled", "The compiled kernels.", 0, FUNCTIONS};

PyMODINIT_FUNC PyInit__compiled(void) { return PyModuleDef_Init(&MODULE); }
