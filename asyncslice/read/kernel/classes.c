/* Sampling labels by class: of the eight voxels around a point, the class with the greatest
 * interpolated share wins. Most points have one class around them, and only the others vote, so the
 * number of classes costs nothing. */
#include "points.h"

enum { CORNERS = 8 };

/* The points that lie between classes. Each has a byte for each corner: the class, or its rank. A
 * corner's number has a bit for each axis, of which the lowest is for columns. */
typedef struct {
    size_t count;
    uint32_t points[LINE_BLOCK], near[LINE_BLOCK], far[LINE_BLOCK];
} Mixed;

INLINE void set_mixed(Mixed *mixed, size_t at, uint32_t point, uint32_t near, uint32_t far) {
    mixed->points[at] = point;
    mixed->near[at] = near;
    mixed->far[at] = far;
}

/* Some points' fractions, and their corners: those in the nearer slice and those in the farther. */
typedef struct {
    Floats fractions[3];
    Integers slices[2];
} Neighbourhoods;

/* Of two classes with equal shares the greater wins, as in nnU-Net. */
INLINE void vote_lanes(Integers *winners, const Neighbourhoods *around, int corners) {
    Integers classes[CORNERS], best_share = {0}, best = {0};
    Floats weights[CORNERS];
    for (int corner = 0; corner < corners; corner++) {
        const Floats *fractions = around->fractions;
        classes[corner] = around->slices[corner / 4] >> corner % 4 * 8 & 255;
        weights[corner] = (corner & 4 ? fractions[SLICE] : 1 - fractions[SLICE]) *
                          (corner & 2 ? fractions[ROW] : 1 - fractions[ROW]) *
                          (corner & 1 ? fractions[COLUMN] : 1 - fractions[COLUMN]);
    }
    for (int corner = 0; corner < corners; corner++) {
        Floats sum = {0};
        for (int other = 0; other < corners; other++)
            sum += (Floats)((Integers)weights[other] & (classes[other] == classes[corner]));
        Integers share = (Integers)sum; /* The bits of positive floats are in their order. */
        Integers wins = (share > best_share) | ((share == best_share) & (classes[corner] > best));
        best = (classes[corner] & wins) | (best & ~wins);
        best_share = (share & wins) | (best_share & ~wins);
    }
    *winners = best;
}

/* Writes each mixed point's winning byte at the point's own index. */
static VECTORISED(void, vote, (uint8_t *out, Mixed *mixed, const Points *points, bool planar),
                  (out, mixed, points, planar)) {
    for (size_t at = mixed->count; at % LANES; at++) /* The last point fills the last vector. */
        set_mixed(mixed, at, mixed->points[at - 1], mixed->near[at - 1], mixed->far[at - 1]);
    for (size_t first = 0; first < mixed->count; first += LANES) {
        const uint32_t *chosen = mixed->points + first;
        Neighbourhoods around = {
            .slices = {*(Integers *)(mixed->near + first), *(Integers *)(mixed->far + first)}};
        for (Axis axis = planar ? ROW : SLICE; axis < 3; axis++)
            for (size_t lane = 0; lane < LANES; lane++)
                around.fractions[axis][lane] = points->fractions[axis][chosen[lane]];
        Integers winners;
        if (planar)
            vote_lanes(&winners, &around, CORNERS / 2);
        else
            vote_lanes(&winners, &around, CORNERS);
        for (size_t lane = 0; lane < LANES; lane++)
            out[chosen[lane]] = winners[lane];
    }
}

INLINE uint32_t load_square(const uint8_t *voxel, size_t row_stride) {
    return load_u16(voxel) | (uint32_t)load_u16(voxel + row_stride) << 16;
}

static void sample_bytes(const Box *box, const Points *points, size_t count, bool planar,
                         uint8_t *restrict out) {
    size_t row_stride = box->row_stride, slice_stride = planar ? 0 : box->slice_stride, found = 0;
    const uint8_t *voxels = box->data;
    Mixed mixed;
    for (size_t at = 0; at < count; at++) {
        const uint8_t *voxel = voxels + points->indices[at];
        uint32_t near = load_square(voxel, row_stride);
        uint32_t far = load_square(voxel + slice_stride, row_stride);
        out[at] = near;
        /* It is kept only if they differ, which a branch could not predict. */
        set_mixed(&mixed, found, at, near, far);
        found += (near ^ far) | (near ^ (near << 8 | near >> 24)) ? 1 : 0;
    }
    mixed.count = found;
    vote(out, &mixed, points, planar);
}

static void load_corners(int64_t classes[CORNERS], const Box *box, size_t index, bool planar) {
    for (int corner = 0; corner < CORNERS; corner++)
        classes[corner] =
            ((const int64_t *)box->data)[index + (corner & 1) + (corner & 2 ? box->row_stride : 0) +
                                         (corner & 4 && !planar ? box->slice_stride : 0)];
}

/* For each corner, a byte with the number of corners whose class is less. */
static uint64_t rank_corners(const int64_t classes[CORNERS]) {
    uint64_t ranks = 0;
    for (int corner = 0; corner < CORNERS; corner++)
        for (int other = 0; other < CORNERS; other++)
            ranks += classes[other] < classes[corner] ? 1ull << 8 * corner : 0;
    return ranks;
}

/* Classes that need more than a byte vote by their ranks. */
static void sample_wide(const Box *box, const Points *points, size_t count, bool planar,
                        int64_t *out) {
    Mixed mixed;
    mixed.count = 0;
    int64_t classes[CORNERS];
    for (size_t at = 0; at < count; at++) {
        load_corners(classes, box, points->indices[at], planar);
        out[at] = classes[0];
        if (memcmp(classes, classes + 1, (CORNERS - 1) * sizeof *classes)) {
            uint64_t ranks = rank_corners(classes);
            set_mixed(&mixed, mixed.count++, at, ranks, ranks >> 32);
        }
    }
    uint8_t winners[LINE_BLOCK];
    vote(winners, &mixed, points, planar);
    for (size_t at = 0; at < mixed.count; at++) {
        uint32_t point = mixed.points[at];
        const uint8_t *ranks = (const uint8_t *)(uint32_t[]){mixed.near[at], mixed.far[at]};
        load_corners(classes, box, points->indices[point], planar);
        out[point] = classes[(const uint8_t *)memchr(ranks, winners[point], CORNERS) - ranks];
    }
}

void sample_classes(const Box *box, const Line *line, size_t first, size_t count, void *out) {
    Points points;
    find_points(&points, box, line, first, count, true);
    if (box->type == U8)
        sample_bytes(box, &points, count, line->planar, out);
    else
        sample_wide(box, &points, count, line->planar, out);
}
