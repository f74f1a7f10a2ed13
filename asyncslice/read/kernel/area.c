/* Sampling by area: each point is the mean over a box around it, in which a voxel counts by the
 * share that it fills. Rows are summed first, so that the points of one row can share that work. */
#include "points.h"

/* A point's extent on one axis, as coordinates, and the voxels that it overlaps. */
typedef struct {
    int64_t low, high, first, end;
    int bits;
    float per_unit;
} Extent;

INLINE Extent find_extent(const Line *line, Axis axis, size_t point) {
    LineAxis along = line->axes[axis];
    int64_t centre = clamp((int32_t)(along.terms[point] + along.base), 0, along.last);
    int64_t reach = line->reach[axis];
    Extent extent = {.low = max64(centre - reach, 0), .bits = line->fraction_bits};
    extent.high = reach ? min64(centre + reach, along.last) : centre + 1;
    extent.first = extent.low >> extent.bits;
    extent.end = ((extent.high - 1) >> extent.bits) + 1;
    extent.per_unit = 1 / (float)(extent.high - extent.low);
    return extent;
}

INLINE float weight(Extent extent, int64_t index) {
    int64_t overlap =
        min64(extent.high, (index + 1) << extent.bits) - max64(extent.low, index << extent.bits);
    return (float)overlap * extent.per_unit;
}

/* Fills the sums of the columns from `first` to `end`, over the slices and rows of a point. */
INLINE void sum_rows(const Box *box, const Line *line, size_t point, int64_t first, int64_t end,
                     Type type) {
    Extent slices = find_extent(line, SLICE, point);
    Extent rows = find_extent(line, ROW, point);
    float *restrict sums = line->sums;
    for (int64_t column = first; column < end; column++)
        sums[column] = 0;
    for (int64_t slice = slices.first; slice < slices.end; slice++)
        for (int64_t row = rows.first; row < rows.end; row++) {
            float factor = weight(slices, slice) * weight(rows, row);
            size_t start = slice * box->slice_stride + row * box->row_stride;
            for (int64_t column = first; column < end; column++)
                sums[column] += factor * box_voxel(box, start + column, type);
        }
}

INLINE void average_points(const Box *box, const Line *line, size_t first, size_t count, float *out,
                           Type type) {
    if (line->along_rows) {
        Extent start = find_extent(line, COLUMN, first);
        Extent stop = find_extent(line, COLUMN, first + count - 1);
        sum_rows(box, line, first, min64(start.first, stop.first), max64(start.end, stop.end),
                 type);
    }
    for (size_t at = 0; at < count; at++) {
        Extent columns = find_extent(line, COLUMN, first + at);
        if (!line->along_rows)
            sum_rows(box, line, first + at, columns.first, columns.end, type);
        float mean = 0;
        for (int64_t column = columns.first; column < columns.end; column++)
            mean += weight(columns, column) * line->sums[column];
        out[at] = mean;
    }
}

VECTORISED(void, sample_area,
           (const Box *box, const Line *line, size_t first, size_t count, void *out),
           (box, line, first, count, out)) {
    Box copy = *box; /* No store can change it, so it stays in registers. */
    FOR_BOX_TYPE(copy.type, average_points, &copy, line, first, count, out);
}
