/* Sampling a line of points in three passes: find them, fetch their voxels, and mix those. The
 * first and last are vector code. Plain loads fetch as fast as gather instructions do at best. */
#include "resample.h"

typedef struct {
    int32_t places[LINE_BLOCK];
    float fractions[3][LINE_BLOCK];
} Points;

Type box_type(const Output *output, Type stored) {
    if (output->flags & NEAREST || stored == U16)
        return stored;
    return stored <= I16 ? I16 : F32;
}

INLINE int32_t within(uint32_t coordinate, int32_t last) {
    int32_t value = (int32_t)coordinate < 0 ? 0 : (int32_t)coordinate;
    return value < last ? value : last;
}

/* Gives the point's whole voxels along an axis, and notes the fraction that is left. */
INLINE int32_t split(Points *restrict points, const Line *line, Axis axis, size_t at, bool linear) {
    int bits = line->fraction_bits;
    int32_t coordinate = within(line->terms[axis][at] + line->base[axis], line->last[axis]);
    if (linear)
        points->fractions[axis][at] = (float)(coordinate & ((1 << bits) - 1)) * line->unit;
    return coordinate >> bits;
}

INLINE void place_points(Points *restrict points, const Box *box, const Line *given, size_t count,
                         bool planar, bool linear) {
    const Line line = *given;
    int32_t slice_stride = box->slice_stride, row_stride = box->row_stride;
    int32_t slice = within(line.base[SLICE], line.last[SLICE]) >> line.fraction_bits;
    for (size_t at = 0; at < count; at++)
        points->places[at] =
            (planar ? slice : split(points, &line, SLICE, at, linear)) * slice_stride +
            split(points, &line, ROW, at, linear) * row_stride +
            split(points, &line, COLUMN, at, linear);
}

INLINE void find_points_loop(Points *points, const Box *box, const Line *line, size_t count,
                             bool linear) {
    if (line->planar && linear)
        place_points(points, box, line, count, true, true);
    else if (line->planar)
        place_points(points, box, line, count, true, false);
    else if (linear)
        place_points(points, box, line, count, false, true);
    else
        place_points(points, box, line, count, false, false);
}
VECTORISED(find_points,
           (Points * points, const Box *box, const Line *line, size_t count, bool linear),
           (points, box, line, count, linear))

INLINE void fetch_each(uint8_t *restrict out, const uint8_t *restrict voxels, const int32_t *places,
                       size_t count, size_t item_size) {
#pragma GCC unroll 4
    for (size_t at = 0; at < count; at++)
        memcpy(out + at * item_size, voxels + (size_t)(uint32_t)places[at] * item_size, item_size);
}

void sample_nearest(const Box *box, const Line *line, size_t count, void *out) {
    Points points;
    find_points(&points, box, line, count, false);
    size_t size = type_size(box->type);
    if (size == 1)
        fetch_each(out, box->data, points.places, count, 1);
    else if (size == 2)
        fetch_each(out, box->data, points.places, count, 2);
    else if (size == 4)
        fetch_each(out, box->data, points.places, count, 4);
    else
        fetch_each(out, box->data, points.places, count, 8);
}

/* For each point, its two neighbours along a row, on the row above it and on the row below. */
typedef union {
    uint32_t integers[2][LINE_BLOCK];
    float floats[2][2 * LINE_BLOCK];
} Pairs;

INLINE void fetch_pairs(uint8_t *restrict upper, uint8_t *restrict lower, const uint8_t *voxels,
                        size_t row_stride, const int32_t *places, size_t count, size_t item_size) {
    const uint8_t *below = voxels + row_stride * item_size;
#pragma GCC unroll 4
    for (size_t at = 0; at < count; at++) {
        size_t place = (uint32_t)places[at];
        memcpy(upper + 2 * at * item_size, voxels + place * item_size, 2 * item_size);
        memcpy(lower + 2 * at * item_size, below + place * item_size, 2 * item_size);
    }
}

/* A neighbour of weight 0 may be NaN, or lie outside the box, and must not count. */
INLINE float mix_floats(float first, float second, float fraction) {
    return fraction == 0 ? first : first + fraction * (second - first);
}

INLINE float mix_integers(uint32_t pair, float fraction, bool is_signed) {
    int32_t first = is_signed ? (int32_t)(pair << 16) >> 16 : (int32_t)(pair & 0xFFFF);
    int32_t second = is_signed ? (int32_t)pair >> 16 : (int32_t)(pair >> 16);
    return (float)first + fraction * (float)(second - first);
}

INLINE void mix_integer_rows(float *restrict out, const Pairs *pairs, const Points *points,
                             size_t count, bool is_signed) {
    for (size_t at = 0; at < count; at++) {
        float across = points->fractions[COLUMN][at];
        float upper = mix_integers(pairs->integers[0][at], across, is_signed);
        float lower = mix_integers(pairs->integers[1][at], across, is_signed);
        out[at] = upper + points->fractions[ROW][at] * (lower - upper);
    }
}

INLINE void mix_rows_loop(float *restrict out, const Pairs *pairs, const Points *points,
                          size_t count, Type type) {
    if (type == I16)
        mix_integer_rows(out, pairs, points, count, true);
    else if (type == U16)
        mix_integer_rows(out, pairs, points, count, false);
    else
        for (size_t at = 0; at < count; at++) {
            float across = points->fractions[COLUMN][at];
            float upper =
                mix_floats(pairs->floats[0][2 * at], pairs->floats[0][2 * at + 1], across);
            float lower =
                mix_floats(pairs->floats[1][2 * at], pairs->floats[1][2 * at + 1], across);
            out[at] = mix_floats(upper, lower, points->fractions[ROW][at]);
        }
}
VECTORISED(mix_rows,
           (float *out, const Pairs *pairs, const Points *points, size_t count, Type type),
           (out, pairs, points, count, type))

INLINE void mix_slices_loop(float *restrict out, const float *restrict next, const Points *points,
                            size_t count) {
    for (size_t at = 0; at < count; at++)
        out[at] = mix_floats(out[at], next[at], points->fractions[SLICE][at]);
}
VECTORISED(mix_slices, (float *out, const float *next, const Points *points, size_t count),
           (out, next, points, count))

static void sample_slice(const Box *box, size_t offset, const Points *points, size_t count,
                         float *out) {
    Pairs pairs;
    if (box->type == F32)
        fetch_pairs((uint8_t *)pairs.floats[0], (uint8_t *)pairs.floats[1], box->data + 4 * offset,
                    box->row_stride, points->places, count, 4);
    else
        fetch_pairs((uint8_t *)pairs.integers[0], (uint8_t *)pairs.integers[1],
                    box->data + 2 * offset, box->row_stride, points->places, count, 2);
    mix_rows(out, &pairs, points, count, box->type);
}

void sample_linear(const Box *box, const Line *line, size_t count, float *out) {
    Points points;
    find_points(&points, box, line, count, true);
    sample_slice(box, 0, &points, count, out);
    if (!line->planar) {
        float next[LINE_BLOCK];
        sample_slice(box, box->slice_stride, &points, count, next);
        mix_slices(out, next, &points, count);
    }
}
