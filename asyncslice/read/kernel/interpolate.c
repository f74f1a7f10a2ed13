/* Linear interpolation: fetch the voxels around each point of a line, and mix those. */
#include "points.h"

/* A neighbour of weight 0 may be NaN, or lie outside the box, and must not count. */
INLINE float mix(float first, float second, float fraction) {
    return fraction == 0 ? first : first + fraction * (second - first);
}

INLINE float mix_slice(const Box *box, size_t index, float down, float across, Type type) {
    size_t below = index + box->row_stride;
    return mix(mix(box_voxel(box, index, type), box_voxel(box, index + 1, type), across),
               mix(box_voxel(box, below, type), box_voxel(box, below + 1, type), across), down);
}

INLINE void mix_points(const Box *box, const Points *points, size_t count, bool planar,
                       float *restrict out, Type type) {
    for (size_t at = 0; at < count; at++) {
        size_t index = points->indices[at];
        float down = points->fractions[ROW][at], across = points->fractions[COLUMN][at];
        out[at] = mix_slice(box, index, down, across, type);
        if (!planar)
            out[at] = mix(out[at], mix_slice(box, index + box->slice_stride, down, across, type),
                          points->fractions[SLICE][at]);
    }
}

static void interpolate_portable(const Box *box, const Points *points, size_t count, bool planar,
                                 float *out) {
    FOR_BOX_TYPE(box->type, mix_points, box, points, count, planar, out);
}

#ifdef VECTOR_NAME
VECTOR INLINE Floats mix_lanes(Floats first, Floats second, Floats fractions, Type type) {
    Floats mixed = first + fractions * (second - first);
    return type == F32 ? blend(fractions == 0, first, mixed) : mixed;
}

/* Some points' neighbours on their left and right. One load holds both of a 16-bit type. */
typedef struct {
    Integers left, right;
} Pairs;

VECTOR INLINE Pairs fetch_pairs(const uint8_t *row, const size_t indices[LANES], Type type) {
    if (type == F32)
        return (Pairs){fetch_lanes(row, indices, 4), fetch_lanes(row + 4, indices, 4)};
    return (Pairs){.left = fetch_lanes(row, indices, 2)};
}

VECTOR INLINE Floats to_floats(Integers values) { return __builtin_convertvector(values, Floats); }

VECTOR INLINE Floats mix_pairs(Pairs pairs, Floats across, Type type) {
    Integers both = pairs.left;
    if (type == F32)
        return mix_lanes((Floats)pairs.left, (Floats)pairs.right, across, type);
    if (type == U16)
        return mix_lanes(to_floats(both & 0xFFFF), to_floats((Integers)((Unsigneds)both >> 16)),
                         across, type);
    return to_floats(weigh_pairs(both, 1, 0)) + across * to_floats(weigh_pairs(both, -1, 1));
}

/* Above and below in the nearer slice, and then in the farther one. */
typedef struct {
    Pairs rows[4];
} Neighbours;

VECTOR INLINE Neighbours fetch_neighbours(const uint8_t *const origins[4], const uint32_t *indices,
                                          bool planar, Type type) {
    size_t chosen[LANES];
    load_indices(chosen, indices);
    Neighbours neighbours = {0};
    for (int row = 0; row < (planar ? 2 : 4); row++)
        neighbours.rows[row] = fetch_pairs(origins[row], chosen, type);
    return neighbours;
}

VECTOR INLINE Floats mix_neighbours(Neighbours neighbours, const Points *points, size_t at,
                                    bool planar, Type type) {
    const Pairs *rows = neighbours.rows;
    Floats down = *(const Floats *)(points->fractions[ROW] + at);
    Floats across = *(const Floats *)(points->fractions[COLUMN] + at);
    Floats near =
        mix_lanes(mix_pairs(rows[0], across, type), mix_pairs(rows[1], across, type), down, type);
    if (planar)
        return near;
    Floats far =
        mix_lanes(mix_pairs(rows[2], across, type), mix_pairs(rows[3], across, type), down, type);
    return mix_lanes(near, far, *(const Floats *)(points->fractions[SLICE] + at), type);
}

/* The compiler must forget how this address came about, or it works it out again for each load. */
INLINE const uint8_t *box_origin(const Box *box, size_t slices, size_t rows) {
    const uint8_t *origin =
        box->data + (slices * box->slice_stride + rows * box->row_stride) * type_size(box->type);
    __asm__("" : "+r"(origin));
    return origin;
}

/* It fetches one vector ahead, or mixing would clog the processor while it waits for voxels. */
VECTOR INLINE void mix_vectors(const Box *box, const Points *points, size_t count, bool planar,
                               float *restrict out, Type type) {
    const uint8_t *origins[] = {box_origin(box, 0, 0), box_origin(box, 0, 1), box_origin(box, 1, 0),
                                box_origin(box, 1, 1)};
    Neighbours present = fetch_neighbours(origins, points->indices, planar, type);
    size_t at = 0;
    for (; at + LANES < count; at += LANES) {
        Neighbours next = fetch_neighbours(origins, points->indices + at + LANES, planar, type);
        *(Floats *)(out + at) = mix_neighbours(present, points, at, planar, type);
        present = next;
    }
    *(Floats *)(out + at) = mix_neighbours(present, points, at, planar, type);
}

VECTOR static void interpolate_vector(const Box *box, const Points *points, size_t count,
                                      bool planar, float *out) {
    if (planar)
        FOR_BOX_TYPE(box->type, mix_vectors, box, points, count, true, out);
    else
        FOR_BOX_TYPE(box->type, mix_vectors, box, points, count, false, out);
}
#endif

void sample_linear(const Box *box, const Line *line, size_t first, size_t count, void *out) {
    Points points;
    find_points(&points, box, line, first, count, true);
    CHOOSE(interpolate, box, &points, count, line->planar, out);
}
