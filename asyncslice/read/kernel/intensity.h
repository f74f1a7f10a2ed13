/* The steps that change a normalised float32 image. */
#ifndef ASYNCSLICE_INTENSITY_H
#define ASYNCSLICE_INTENSITY_H

#include "common.h"

/* `voxels` is scratch memory, which a step may exchange for other. */
typedef struct {
    float *voxels;
    const int32_t *shape;
    size_t count;
} Image;

Status apply_step(Image *image, const Step *step);
Status blur_axis(Image *image, Axis axis, float sigma);
Status coarsen_axis(Image *image, Axis axis, float scale);

/* The C library's functions differ between systems, and do not vectorise. These are Taylor series,
 * good to about seven digits. */

/* For a normal, positive `x`. */
INLINE float logarithm2(float x) {
    int32_t exponent = (int32_t)(load_u32(&x) - 0x3F3504F3) >> 23; /* The bits of sqrt(1 / 2). */
    uint32_t bits = load_u32(&x) - ((uint32_t)exponent << 23);
    float ratio = (load_f32(&bits) - 1) / (load_f32(&bits) + 1), square = ratio * ratio;
    float sum =
        ((0.41219858f * square + 0.57707802f) * square + 0.96179669f) * square + 2.88539008f;
    return (float)exponent + ratio * sum;
}

/* For `x` up to 0. */
INLINE float power2(float x) {
    /* At least -100, since subnormal results are slow. Compared as bits, it stays vector code. */
    uint32_t bounded = load_u32(&x) < 0xC2C80000 ? load_u32(&x) : 0xC2C80000;
    x = load_f32(&bounded);
    int32_t whole = (int32_t)(x - 0.5f);
    float rest = x - (float)whole;
    uint32_t bits = (uint32_t)(whole + 127) << 23;
    float sum = ((0.00015403530f * rest + 0.0013333558f) * rest + 0.0096181291f) * rest;
    sum = (((sum + 0.055504109f) * rest + 0.24022651f) * rest + 0.69314718f) * rest + 1;
    return sum * load_f32(&bits);
}

#endif
