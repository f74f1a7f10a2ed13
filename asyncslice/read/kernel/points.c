/* Turns the coordinates of a line into indices and fractions, a vector at a time. */
#include "points.h"

/* Spelt out as vectors, since Clang would take most of these points one by one. */
INLINE void find_coordinates(Integers *out, LineAxis along, size_t at, bool clamps) {
    Integers values = (Integers)(*(const Unsigneds *)(along.terms + at) + along.base);
    if (clamps) {
        Integers excess = (values & ~(values >> 31)) - along.last;
        values = (excess & excess >> 31) + along.last;
    }
    *out = values;
}

INLINE void store_fractions(float *out, const Integers *coordinates, int32_t mask, float unit) {
    *(Floats *)out = __builtin_convertvector(*coordinates & mask, Floats) * unit;
}

/* The points of a straight line lie between its ends, so mostly none needs clamping. */
INLINE bool ends_in_box(const Line *line, size_t first, size_t count, bool planar) {
    bool inside = line->straight;
    for (Axis axis = planar ? ROW : SLICE; axis < 3; axis++) {
        LineAxis along = line->axes[axis];
        inside &= (along.terms[first] + along.base <= (uint32_t)along.last) &
                  (along.terms[first + count - 1] + along.base <= (uint32_t)along.last);
    }
    return inside;
}

INLINE void find_each(Points *restrict points, const Box *box, const Line *line, size_t first,
                      size_t from, size_t end, bool planar, bool with_fractions, bool clamps) {
    LineAxis z = line->axes[SLICE], y = line->axes[ROW], x = line->axes[COLUMN];
    int32_t bits = line->fraction_bits;
    int32_t slice_stride = box->slice_stride, row_stride = box->row_stride;
    float unit = line->unit;
    for (size_t at = from; at < end; at += LANES) {
        Integers slices, rows, columns;
        find_coordinates(&rows, y, first + at, clamps);
        find_coordinates(&columns, x, first + at, clamps);
        Integers indices = (rows >> bits) * row_stride + (columns >> bits);
        if (planar) {
            indices += (int32_t)(z.base >> bits) * slice_stride;
        } else {
            find_coordinates(&slices, z, first + at, clamps);
            indices += (slices >> bits) * slice_stride;
        }
        *(Integers *)(points->indices + at) = indices;
        if (!with_fractions)
            continue;
        if (!planar)
            store_fractions(points->fractions[SLICE] + at, &slices, z.fraction_mask, unit);
        store_fractions(points->fractions[ROW] + at, &rows, y.fraction_mask, unit);
        store_fractions(points->fractions[COLUMN] + at, &columns, x.fraction_mask, unit);
    }
}

/* The last vector may go beyond the line's end. */
INLINE void find_all(Points *points, const Box *box, const Line *line, size_t first, size_t count,
                     bool planar, bool with_fractions) {
    size_t inside = ends_in_box(line, first, count, planar) ? count - count % LANES : 0;
    find_each(points, box, line, first, 0, inside, planar, with_fractions, false);
    find_each(points, box, line, first, inside, count, planar, with_fractions, true);
}

/* A tilted line meets a new cache line every few points, in no order that a processor foresees. */
static void prefetch_ahead(const Points *points, const Box *box, int64_t ahead, size_t count) {
    size_t item_size = type_size(box->type);
    uintptr_t origin = (uintptr_t)box->data + (uint64_t)ahead * item_size;
    for (size_t at = 0; at < count; at += 4)
        __builtin_prefetch((const void *)(origin + points->indices[at] * item_size), 0, 2);
}

VECTORISED(void, find_points,
           (Points * points, const Box *box, const Line *line, size_t first, size_t count,
            bool with_fractions),
           (points, box, line, first, count, with_fractions)) {
    if (line->planar && with_fractions)
        find_all(points, box, line, first, count, true, true);
    else if (line->planar)
        find_all(points, box, line, first, count, true, false);
    else if (with_fractions)
        find_all(points, box, line, first, count, false, true);
    else
        find_all(points, box, line, first, count, false, false);
    if (line->ahead)
        prefetch_ahead(points, box, line->ahead, count);
}
