/* Most of a label map is background, and much of a CT is air that lies below its window. Where
 * that is delivered just as padding is, the blank margins of a box need no sampling. */
#include "resample.h"

/* Columns are given up this many at a time, since one takes as long to test as a whole vector. */
enum { STEP = 16 };
/* By axis, how far a face moves at a time. */
static const int64_t FACE_STEPS[3] = {1, 4, STEP};

typedef struct {
    int64_t first[3], end[3];
} Extent;

/* Blank voxels are those up to `limit` in a box of I16, or else those that are 0. */
typedef struct {
    bool has_limit;
    int16_t limit;
} Blank;

/* Interpolation stays between its voxels, and converting keeps or reverses their order. So what
 * holds at both ends of a range of voxels holds for every value that is sampled from them. */
static bool find_limit(const Converter *converter, int16_t *limit) {
    if (!is_like_padding(converter, &(float){INT16_MIN}))
        return false;
    *limit = INT16_MIN;
    for (int32_t step = 1 << 15; step; step /= 2)
        if (is_like_padding(converter, &(float){*limit + step}))
            *limit = (int16_t)(*limit + step);
    return true;
}

typedef int16_t Words __attribute__((vector_size(16), aligned(1)));
typedef uint64_t Halves __attribute__((vector_size(16)));

INLINE Words marks_at(const uint8_t *voxels, Blank blank) {
    Words words = *(const Words *)voxels;
    return blank.has_limit ? words > blank.limit : words;
}

/* The last vector may overlap the one before. */
INLINE bool is_blank_row(const uint8_t *row, size_t size, Blank blank) {
    Words marks = marks_at(row + size - sizeof(Words), blank);
#pragma GCC unroll 4
    for (size_t at = 0; at + sizeof(Words) < size; at += sizeof(Words))
        marks |= marks_at(row + at, blank);
    return !(((Halves)marks)[0] | ((Halves)marks)[1]);
}

/* A part that is narrower than a vector is not worth skipping. */
static bool is_blank(const Box *box, Blank blank, Extent part) {
    size_t item_size = type_size(box->type);
    size_t size = (part.end[COLUMN] - part.first[COLUMN]) * item_size;
    if (size < sizeof(Words))
        return false;
    for (int64_t slice = part.first[SLICE]; slice < part.end[SLICE]; slice++)
        for (int64_t row = part.first[ROW]; row < part.end[ROW]; row++) {
            int64_t place = slice * box->slice_stride + row * box->row_stride + part.first[COLUMN];
            if (!is_blank_row(box->data + place * item_size, size, blank))
                return false;
        }
    return true;
}

/* The part of an extent that lies from `near` to `far` inside one of its faces. */
static Extent layer_of(Extent extent, Axis axis, bool from_end, int64_t near, int64_t far) {
    int64_t first = from_end ? extent.end[axis] - far : extent.first[axis] + near;
    extent.first[axis] = first;
    extent.end[axis] = first + far - near;
    return extent;
}

/* Moves one face of the extent inwards, for as long as it leaves only blank voxels behind. */
static void trim_face(const Box *box, Blank blank, Extent *extent, Axis axis, bool from_end) {
    int64_t *first = extent->first + axis, *end = extent->end + axis;
    while (*first < *end) {
        int64_t step = least(FACE_STEPS[axis], *end - *first);
        if (!is_blank(box, blank, layer_of(*extent, axis, from_end, 0, step)))
            return;
        *(from_end ? end : first) += from_end ? -step : step;
    }
}

/* A body is round. Voxels fewer than this many rows plus columns from a corner are blank. */
static int64_t blank_corner(const Box *box, Blank blank, Extent extent, bool bottom, bool right) {
    int64_t size =
        least(extent.end[ROW] - extent.first[ROW], extent.end[COLUMN] - extent.first[COLUMN]);
    size -= size % STEP;
    for (int64_t row = 0; row < size; row += STEP) {
        Extent rows = layer_of(extent, ROW, bottom, row, row + STEP);
        while (row < size && !is_blank(box, blank, layer_of(rows, COLUMN, right, 0, size - row)))
            size -= STEP;
    }
    return size;
}

static bool find_blank(const Box *box, const Converter *converter, Blank *blank) {
    blank->has_limit = !(converter->output->flags & NEAREST);
    if (!blank->has_limit)
        return is_like_padding(converter, &(uint64_t){0});
    return box->type == I16 && find_limit(converter, &blank->limit);
}

/* Sampling takes a voxel's value up to `reach` beyond its edges, on each of the two axes. */
static void cut_corners(Bounds *bounds, const Footprint *footprint, const Box *box, Blank blank,
                        Extent extent, int64_t reach) {
    int64_t top = footprint->first[ROW] + extent.first[ROW] - reach,
            bottom = footprint->first[ROW] + extent.end[ROW] + reach,
            left = footprint->first[COLUMN] + extent.first[COLUMN] - reach,
            right = footprint->first[COLUMN] + extent.end[COLUMN] + reach;
    int64_t one = 1 << footprint->fraction_bits, *low = bounds->low, *high = bounds->high;
    low[ROW_PLUS_COLUMN] = (top + left + blank_corner(box, blank, extent, false, false)) * one;
    low[ROW_MINUS_COLUMN] = (top - right + blank_corner(box, blank, extent, false, true)) * one;
    high[ROW_MINUS_COLUMN] = (bottom - left - blank_corner(box, blank, extent, true, false)) * one;
    high[ROW_PLUS_COLUMN] = (bottom + right - blank_corner(box, blank, extent, true, true)) * one;
}

static Bounds trim_stack(const Footprint *footprint, const Box *box, const Converter *converter,
                         const int32_t stack_shape[3]) {
    const int64_t *start = footprint->first, *count = footprint->count;
    int64_t one = 1 << footprint->fraction_bits;
    int64_t height = stack_shape[ROW] * one, width = stack_shape[COLUMN] * one;
    Bounds bounds = {{0, 0, 0, 0, -width},
                     {stack_shape[SLICE] * one, height, width, height + width, height}};
    Blank blank = {0};
    if (!find_blank(box, converter, &blank))
        return bounds;
    Extent extent = {.end = {count[SLICE], count[ROW], count[COLUMN]}};
    /* Interpolation carries a voxel's value into its neighbours. */
    int64_t reach = converter->output->flags & NEAREST ? 0 : 1;
    for (Axis axis = 0; axis < 3; axis++) {
        trim_face(box, blank, &extent, axis, false);
        trim_face(box, blank, &extent, axis, true);
        if (extent.first[axis] > reach)
            bounds.low[axis] = (start[axis] + extent.first[axis] - reach) * one;
        if (extent.end[axis] + reach < count[axis])
            bounds.high[axis] = (start[axis] + extent.end[axis] + reach) * one - 1;
    }
    cut_corners(&bounds, footprint, box, blank, extent, reach);
    return bounds;
}

Bounds find_bounds(const Footprint *footprint, const Box *box, const Converter *converter,
                   const int32_t stack_shape[3]) {
    Bounds bounds = trim_stack(footprint, box, converter, stack_shape);
    if (converter->output->flags & NEIGHBOURS) { /* The outermost slices repeat without end. */
        bounds.low[SLICE] = INT64_MIN;
        bounds.high[SLICE] = INT64_MAX;
    }
    return bounds;
}
