/* Where an output's voxels lie in its stack, and sampling them there.
 *
 * A coordinate is a fixed-point number counted from the stack's outer edge, so voxel i covers i to
 * i + 1. It is the sum of one rounded term for each axis of the output, and so is the same in
 * every implementation. */
#ifndef ASYNCSLICE_RESAMPLE_H
#define ASYNCSLICE_RESAMPLE_H

#include "values.h"

/* The part of a stack that an output touches. `count` is all 0 if there is none. */
typedef struct {
    int64_t first[3], count[3];
    int fraction_bits;
} Footprint;

int64_t coordinate_term(const Output *output, int fraction_bits, Axis axis, Axis along,
                        int64_t index);
Footprint find_footprint(const Plan *plan, const Output *output);
/* Whether the output is a crop, perhaps mirrored, so that its voxels need only be copied. */
bool is_copy(const Output *output);

/* A footprint's voxels. Strides count items. */
typedef struct {
    uint8_t *data;
    Type type;
    int32_t row_stride, slice_stride;
} Box;

/* Where an output's values go. Strides count bytes. */
typedef struct {
    uint8_t *data;
    size_t item_size, row_stride, plane_stride;
} Canvas;

/* The type in which the samplers below want a stack's voxels. */
Type box_type(const Output *output, Type stored);
Status resample(const Plan *plan, const Output *output, const Footprint *footprint, const Box *box,
                const Converter *converter, const Canvas *canvas);

enum { LINE_BLOCK = 512 };

/* Points in a box: on each axis `terms[i] + base`, held within 0 and `last`. In a `planar` line
 * all points lie on the slice of `base`. The terms must be followed by SLACK. */
typedef struct {
    uint32_t *terms[3];
    uint32_t base[3];
    int32_t last[3];
    int fraction_bits;
    float unit; /* What a coordinate of 1 is worth, in voxels. */
    bool planar;
} Line;

/* Up to LINE_BLOCK points from `first` on: in the box's type, or as float32. */
void sample_nearest(const Box *box, const Line *line, size_t first, size_t count, void *out);
void sample_linear(const Box *box, const Line *line, size_t first, size_t count,
                   float out[LINE_BLOCK]);

/* Narrows the box's whole extent, from 0 to `end`, to where its voxels are not 0. */
void trim_zeros(const Box *box, int64_t first[3], int64_t end[3]);

/* A displacement that is a cubic B-spline over a few control points. */
typedef struct {
    const Output *output;
    const float *points;
    float *weights[3], *sums;
    float plane[3][MAX_ELASTIC_POINTS][MAX_ELASTIC_POINTS];
} Elastic;

/* The greatest displacement along an axis of the stack, in voxels. */
float elastic_reach(const Plan *plan, const Output *output, Axis axis);
Status elastic_open(Elastic *elastic, const Plan *plan, const Output *output);
void elastic_plane(Elastic *elastic, int64_t plane);
/* Writes `terms` plus the displacements along `axis` of a row of the current plane. */
void elastic_row(Elastic *elastic, Axis axis, int64_t row, int fraction_bits, const int64_t *terms,
                 int64_t *out);
void elastic_close(Elastic *elastic);

/* Picks a class that the box holds, and one of its voxels: priority, row and column. */
void locate(const Output *output, const Footprint *footprint, const Box *box,
            const Converter *converter, int64_t found[3]);

#endif
