/* Where an output's voxels lie in its stack, and sampling them there.
 *
 * A coordinate is a fixed-point number counted from the stack's outer edge, so voxel i covers i to
 * i + 1. It is the sum of one rounded term for each axis of the output, and so is the same in
 * every implementation. */
#pragma once

#include <math.h>

#include "values.h"

/* The voxels whose indices, multiplied by `normal`, are within `radius` of `centre`. */
typedef struct {
    double normal[3], centre, radius;
} Slab;

enum { MAX_SLABS = 12 };

/* The part of a stack that an output touches: a box, whose `count` is all 0 if there is none. A
 * rotated output touches only the part of it that lies within all slabs. */
typedef struct {
    int64_t first[3], count[3];
    int64_t visible_first[3], visible_end[3]; /* Beyond these is padding. */
    int64_t reach[3]; /* A point is the mean over so much to either side, as a coordinate. */
    int fraction_bits, slab_count;
    Slab slabs[MAX_SLABS];
} Footprint;

INLINE bool is_aligned(const Output *output, Axis axis) {
    return output->matrix[axis][(axis + 1) % 3] == 0 && output->matrix[axis][(axis + 2) % 3] == 0;
}

INLINE bool is_nearest_along(const Output *output, Axis axis) {
    return output->flags & (NEAREST | NEAREST_ALONG << axis);
}

/* What each index `along` an output adds to the coordinate on an axis of the stack. */
typedef struct {
    double start, step, voxel;
    bool in_float32;
} Progression;

INLINE Progression find_progression(const Output *output, int fraction_bits, Axis axis,
                                    Axis along) {
    /* In float32, a point midway between two voxels falls to the one that torch gives it. */
    return (Progression){along == axis ? output->matrix[axis][3] + 0.5 : 0,
                         output->matrix[axis][along], 1 << fraction_bits,
                         is_nearest_along(output, axis) && is_aligned(output, axis)};
}

/* `llrint` in a form that vectorises. Adding 1.5 * 2**52 leaves the nearest whole number in a
 * double's low bits, so a greater one is taken in two halves. */
INLINE int64_t nearest_integer(double value) {
    const double shift = 0x1.8p52;
    double high = value * 0x1p-32 + shift, low = value - (high - shift) * 0x1p32 + shift;
    return (int64_t)((load_u64(&high) << 32) + load_u64(&low) - load_u64(&shift));
}

INLINE int64_t term_at(Progression progression, int32_t index) {
    double term = progression.step * index + progression.start;
    term = (progression.in_float32 ? (float)term : term) * progression.voxel;
    return nearest_integer(fabs(term) > 0x1p60 ? copysign(0x1p60, term) : term);
}

INLINE int64_t coordinate_term(const Output *output, int fraction_bits, Axis axis, Axis along,
                               int32_t index) {
    return term_at(find_progression(output, fraction_bits, axis, along), index);
}

void find_footprint(Footprint *footprint, const Plan *plan, const Output *output);
/* What a footprint holds of a slice within one row of tiles. */
Region touched_region(const Footprint *footprint, const StackHeader *stack, int64_t position,
                      int64_t tile_row);
/* Sets a byte for each tile of a slice that the footprint touches. */
void mark_tiles(uint8_t *marks, const Footprint *footprint, const StackHeader *stack,
                int64_t position);
/* Whether the output is a crop, perhaps mirrored, so that its voxels need only be copied. */
bool is_copy(const Output *output);

/* The three axes of a stack, and then the two diagonals of its slices. */
enum { ROW_PLUS_COLUMN = 3, ROW_MINUS_COLUMN, DIRECTIONS };
#define IN_EACH_DIRECTION(z, y, x) {z, y, x, (y) + (x), (y) - (x)}

/* In each direction, the least and the greatest coordinate. */
typedef struct {
    int64_t low[DIRECTIONS], high[DIRECTIONS];
} Bounds;

/* Which voxels are delivered just as padding is: none that is known, those that are 0, or those up
 * to a limit in a box of I16. */
typedef enum { NO_BACKGROUND, ZERO_BACKGROUND, LOW_BACKGROUND } Background;

/* The bounds of a box's other voxels, in the stack's indices. Without any, they are reversed. */
typedef struct {
    Background background;
    int16_t limit;
    Bounds bounds;
} Foreground;

/* A footprint's voxels. Those outside its slabs are never filled. Strides count items. */
typedef struct {
    uint8_t *data;
    Type type;
    int32_t row_stride, slice_stride;
    Foreground foreground;
} Box;

/* `converter` is the one for sampled values. */
void foreground_init(Box *box, const Output *output, const Converter *converter);
/* Widens the foreground by a region that has just been put into the box, and is at `rows` there. */
void foreground_add(Box *box, int64_t position, Region region, RowView rows);
/* Where in the stack sampling might give something other than padding. */
Bounds find_bounds(const Footprint *footprint, const Box *box, const Output *output);

/* Where an output's values go. Strides count bytes. */
typedef struct {
    uint8_t *data;
    size_t item_size, row_stride, plane_stride;
} Destination;

Status resample(const Plan *plan, const Output *output, const Footprint *footprint, const Box *box,
                const Converter *converter, const Destination *destination);

enum { LINE_BLOCK = 512 };

/* Points along one axis of a box: `terms[i] + base`, held within 0 and `last`. The terms must be
 * followed by SLACK. */
typedef struct {
    uint32_t *terms, base;
    int32_t last, fraction_mask; /* That is 0 on an axis that takes the nearest voxel. */
} LineAxis;

/* In a `planar` line all points lie on the slice of `base`, and in a `straight` one each axis's
 * terms only rise or only fall. */
typedef struct {
    LineAxis axes[3];
    int fraction_bits;
    float unit; /* What a coordinate of 1 is worth, in voxels. */
    bool planar, straight;
    int64_t ahead; /* From a point to about its like a few planes on, in items of the box; or 0. */
    /* For sampling by area: the footprint's reach, whether the line stays in one row of the stack,
     * and a sum for each column of the box. */
    const int64_t *reach;
    bool along_rows;
    float *sums;
} Line;

/* Samples from 1 to LINE_BLOCK points from `first` on. `out` needs room for whole vectors. */
typedef void Sampler(const Box *box, const Line *line, size_t first, size_t count, void *out);
/* These give the box's type, which for classes is U8 or I64. */
Sampler sample_nearest, sample_classes;
/* These give float32 from a box of I16, U16 or F32. For areas, coordinates count from the box's
 * edge, and not its first voxel's centre. */
Sampler sample_linear, sample_area;

/* By axis of the stack: the term of one plane of an output, and those of its rows and columns. */
typedef struct {
    int64_t plane[3], *rows[3], *columns[3];
    int fraction_bits;
} Terms;

typedef struct {
    int32_t first, end;
} Span;

/* For some rows of a plane that is not elastic, the columns that lie within the bounds. */
void find_spans(Span *spans, const Output *output, const Terms *terms, int32_t plane, Span rows,
                const Bounds *bounds);

/* A displacement that is a cubic B-spline over a few control points. */
typedef struct {
    const Output *output;
    const float *points;
    float *weights[3], *sums;
    float plane[3][MAX_ELASTIC_POINTS][MAX_ELASTIC_POINTS];
} Elastic;

/* The greatest displacement along an axis of the stack, in voxels. */
float elastic_reach(const Plan *plan, const Output *output, Axis axis);
/* `memory` holds `elastic_size` bytes. */
void elastic_init(Elastic *elastic, const Plan *plan, const Output *output, float *memory);
size_t elastic_size(const Output *output);
void elastic_plane(Elastic *elastic, int64_t plane);
/* The displacements along `axis` of a row of the current plane, in voxels, until the next call. */
const float *elastic_row(Elastic *elastic, Axis axis, int64_t row);
