/* Making sparse rows dense. */
#include "vectors.h"

typedef struct {
    const byte *values, *columns;
    int64_t length, column_size;
    /* The target of each stored column, or NULL if each is its own. */
    const int64_t *targets;
    int64_t target_count, width;
} SparseRow;

/* Each adds a row's values to `dense`, and gives 0 if a column is out of bounds. Integers wrap, as NumPy's do. */
#define DEFINE_ADD_ROW(name, Type)                                                                   \
    static int name(const SparseRow *row, void *dense) {                                             \
        for (int64_t i = 0; i < row->length; i++) {                                                  \
            int64_t column = row->column_size == 2 ? ((const uint16_t *)row->columns)[i]             \
                                                   : ((const uint32_t *)row->columns)[i];            \
            if (row->targets && column >= row->target_count)                                         \
                return 0;                                                                            \
            column = row->targets ? row->targets[column] : column;                                   \
            if (column >= row->width)                                                                \
                return 0;                                                                            \
            if (column >= 0)                                                                         \
                ((Type *)dense)[column] += ((const Type *)row->values)[i];                           \
        }                                                                                            \
        return 1;                                                                                    \
    }

DEFINE_ADD_ROW(add_row_8, uint8_t)
DEFINE_ADD_ROW(add_row_16, uint16_t)
DEFINE_ADD_ROW(add_row_32, uint32_t)
DEFINE_ADD_ROW(add_row_64, uint64_t)
DEFINE_ADD_ROW(add_row_float32, float)
DEFINE_ADD_ROW(add_row_float64, double)
