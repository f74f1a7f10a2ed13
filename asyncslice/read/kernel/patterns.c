/* The steps that depend on where a voxel lies: a bias field, and boxes that are cut out. */
#include <math.h>

#include "intensity.h"

/* A polynomial has so many powers of each coordinate, and no term of a higher total degree. */
enum { POWERS = 4, MAX_BOXES = 1024 };

/* From -1 at the first voxel to 1 at the last. */
INLINE float centred(int32_t index, int32_t size) {
    return (float)(2 * index - (size - 1)) / (float)max64(size - 1, 1);
}

INLINE float cubic(const float terms[POWERS], float x) {
    return ((terms[3] * x + terms[2]) * x + terms[1]) * x + terms[0];
}

static VECTORISED(void, bias_row,
                  (float *restrict voxels, int32_t width, const float *restrict terms),
                  (voxels, width, terms)) {
    for (int32_t column = 0; column < width; column++) {
        float exponent = cubic(terms, centred(column, width));
        float factor = power2(-fabsf(exponent));
        voxels[column] *= select_float(exponent > 0, 1 / factor, factor);
    }
}

/* `terms` are by the power of the column, and then that of the row and of the plane. */
static void bias_plane(float *voxels, const int32_t shape[3], float terms[][POWERS][POWERS],
                       float z) {
    float in_plane[POWERS][POWERS], in_row[POWERS];
    for (int x = 0; x < POWERS; x++)
        for (int y = 0; y < POWERS; y++)
            in_plane[x][y] = cubic(terms[x][y], z);
    for (int32_t row = 0; row < shape[ROW]; row++) {
        for (int x = 0; x < POWERS; x++)
            in_row[x] = cubic(in_plane[x], centred(row, shape[ROW]));
        bias_row(voxels + (size_t)row * shape[COLUMN], shape[COLUMN], in_row);
    }
}

INTENSITY_STEP(bias_field) {
    float bound = step->values[0] * 1.44269504f, terms[POWERS][POWERS][POWERS] = {{{0}}};
    bool is_3d = step->values[1];
    if (!is_between(step->values[0], 0, 100))
        return BAD_PLAN;
    for (int x = 0; x < POWERS; x++)
        for (int y = 0; x + y < POWERS; y++)
            for (int z = 0; x + y + z < POWERS; z++)
                terms[x][y][z] =
                    (2 * uniform(step->seed, (x * POWERS + y) * POWERS + z) - 1) * bound;
    const int32_t *shape = image->shape;
    for (int32_t plane = 0; plane < shape[SLICE]; plane++)
        bias_plane(image->voxels + (size_t)plane * shape[ROW] * shape[COLUMN], shape, terms,
                   is_3d ? centred(plane, shape[SLICE]) : 0);
    return OK;
}

static void fill_box(Image *image, const int64_t first[3], const int64_t count[3], float value) {
    for (int64_t plane = first[SLICE]; plane < first[SLICE] + count[SLICE]; plane++)
        for (int64_t row = first[ROW]; row < first[ROW] + count[ROW]; row++) {
            float *voxels =
                image->voxels + (plane * image->shape[ROW] + row) * image->shape[COLUMN];
            for (int64_t column = first[COLUMN]; column < first[COLUMN] + count[COLUMN]; column++)
                voxels[column] = value;
        }
}

INTENSITY_STEP(cutout) {
    float low = step->values[0], high = step->values[1], boxes = step->values[2];
    uint32_t seed = load_u32(step->values + 4);
    bool is_3d = step->values[5];
    if (!is_between(low, 0, high) || high > 1 || !is_between(boxes, 0, MAX_BOXES))
        return BAD_PLAN;
    for (uint32_t box = 0; box < (uint32_t)boxes; box++) {
        int64_t first[3] = {0}, count[3] = {image->shape[SLICE]};
        for (Axis axis = is_3d ? SLICE : ROW; axis < 3; axis++) {
            int64_t size = image->shape[axis];
            double share = low + (high - low) * uniform(seed, 6 * box + axis);
            count[axis] = clamp(llrint(share * size), 1, size);
            first[axis] = (double)uniform(seed, 6 * box + 3 + axis) * (size - count[axis] + 1);
        }
        fill_box(image, first, count, step->values[3]);
    }
    return OK;
}
