/* What every stage uses: scratch memory and small arithmetic. */
#pragma once

#include "plan.h"
#include "vectors.h"

#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define TRY(call)                                                                                  \
    do {                                                                                           \
        Status status_ = (call);                                                                   \
        if (status_ != OK)                                                                         \
            return status_;                                                                        \
    } while (0)

/* Vector code may touch this many bytes after the end of any scratch memory. */
enum { SLACK = 64 };
enum { CACHE_LINE = 64 };

/* Scratch memory that the thread keeps between calls: page faults cost more than the work. */
void *scratch_alloc(size_t size);
void scratch_free(void *memory);

/* A SCOPED pointer's scratch memory is given back when it goes out of scope. */
#define SCOPED __attribute__((cleanup(scratch_free_at)))
INLINE void scratch_free_at(void *pointer) { scratch_free(*(void **)pointer); }

INLINE int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t clamp(int64_t value, int64_t low, int64_t high) {
    return min64(max64(value, low), high);
}

INLINE int64_t divide_up(int64_t value, int64_t step) { return (value + step - 1) / step; }
INLINE int64_t round_up(int64_t value, int64_t step) { return divide_up(value, step) * step; }

INLINE int64_t tile_rows(const StackHeader *stack) {
    return divide_up(stack->shape[ROW], stack->tile_height);
}
INLINE int64_t tile_columns(const StackHeader *stack) {
    return divide_up(stack->shape[COLUMN], stack->tile_width);
}
INLINE int64_t tiles_per_slice(const StackHeader *stack) {
    return tile_rows(stack) * tile_columns(stack);
}

/* A rectangle of a slice or a chunk. It is empty if it has no `rows`. */
typedef struct {
    int64_t row, rows, column, columns;
} Region;

/* Where a region's rows are in memory, `stride` bytes apart. */
typedef struct {
    uint8_t *data;
    size_t stride;
} RowView;

INLINE size_t type_size(Type type) {
    static const uint8_t sizes[TYPE_COUNT] = {1, 1, 2, 2, 4, 4, 8, 8, 2, 4, 8};
    return sizes[type];
}

INLINE bool is_integer(Type type) { return type < F16; }
