/* The steps that work voxel by voxel. Voxels that are not finite count in no statistic. */
#include "intensity.h"

#include <float.h>
#include <math.h>

/* A processor overlaps short loops better than one long chain of operations. So the costly steps
 * take a block of voxels through one loop after another. */
enum { SUM_LANES = 8, BLOCK = 256 };
static const float TINY = 1e-7f;

/* Sums run in fixed lanes, so that their order is the same with and without vectors. */
typedef struct {
    double sum[SUM_LANES], squares[SUM_LANES];
    float min[SUM_LANES], max[SUM_LANES];
    int32_t count[SUM_LANES];
} Lanes;

typedef struct {
    float mean, deviation, min, max;
} Summary;

/* Up to one voxel for each lane. Without `checks`, all count as finite. */
INLINE void add_voxels(Lanes *restrict lanes, const float *restrict voxels, size_t count,
                       bool checks) {
#ifndef __clang__
#pragma GCC unroll 1 /* GCC makes vector code only of the loop, and Clang only of it unrolled. */
#endif
    for (size_t lane = 0; lane < count; lane++) {
        bool counts = !checks || fabsf(voxels[lane]) <= FLT_MAX;
        double voxel = select_float(counts, voxels[lane], 0);
        float low = select_float(counts, voxels[lane], INFINITY);
        float high = select_float(counts, voxels[lane], -INFINITY);
        lanes->sum[lane] += voxel;
        lanes->squares[lane] += voxel * voxel;
        lanes->min[lane] = low < lanes->min[lane] ? low : lanes->min[lane];
        lanes->max[lane] = high > lanes->max[lane] ? high : lanes->max[lane];
        lanes->count[lane] += counts;
    }
}

INLINE Lanes add_image(const Image *image, bool checks) {
    Lanes lanes = {.sum = {0}};
    for (size_t lane = 0; lane < SUM_LANES; lane++)
        lanes.max[lane] = -(lanes.min[lane] = INFINITY);
    size_t whole = image->count - image->count % SUM_LANES;
    for (size_t at = 0; at < whole; at += SUM_LANES)
        add_voxels(&lanes, image->voxels + at, SUM_LANES, checks);
    Lanes all = lanes; /* A copy, so that the loop above keeps its lanes in registers. */
    add_voxels(&all, image->voxels + whole, image->count - whole, checks);
    return all;
}

/* Nearly always every voxel is finite, which the sums then show. */
static VECTORISED(Lanes, fill_lanes, (const Image *image), (image)) {
    Lanes lanes = add_image(image, false);
    for (size_t lane = 0; lane < SUM_LANES; lane++)
        if (!isfinite(lanes.sum[lane]))
            return add_image(image, true);
    return lanes;
}

static Summary summarise(const Image *image) {
    Lanes lanes = fill_lanes(image);
    double sum = 0, squares = 0, count = 0;
    float min = INFINITY, max = -INFINITY;
    for (size_t lane = 0; lane < SUM_LANES; lane++) {
        sum += lanes.sum[lane];
        squares += lanes.squares[lane];
        count += lanes.count[lane];
        min = fminf(min, lanes.min[lane]);
        max = fmaxf(max, lanes.max[lane]);
    }
    if (!count)
        return (Summary){0, 0, 0, 0};
    double mean = sum / count, variance = fmax(squares - sum * mean, 0) / fmax(count - 1, 1);
    /* Adding 0 settles which of 0 and -0 is the least. */
    return (Summary){(float)mean, (float)sqrt(variance), min + 0.0f, max + 0.0f};
}

/* (voxel - from) * factor + to, held within two bounds. */
static VECTORISED(void, stretch,
                  (Image * image, float from, float factor, float to, float low, float high),
                  (image, from, factor, to, low, high)) {
    float *voxels = image->voxels;
    for (size_t at = 0, count = image->count; at < count; at++) {
        float value = (voxels[at] - from) * factor + to;
        value = value < low ? low : value;
        voxels[at] = value > high ? high : value;
    }
}

INTENSITY_STEP(brightness) {
    stretch(image, 0, step->values[0], -0.0f, -INFINITY, INFINITY);
    return OK;
}

INTENSITY_STEP(contrast) {
    Summary summary = summarise(image);
    stretch(image, summary.mean, step->values[0], summary.mean, summary.min, summary.max);
    return OK;
}

/* Raises each voxel's share of the way from `from` to `from + range` to a power. */
static VECTORISED(void, gamma_curve,
                  (float *restrict voxels, size_t count, float from, float range, float gamma),
                  (voxels, count, from, range, gamma)) {
    float shares[BLOCK], powers[BLOCK], divisor = copysignf(fmaxf(fabsf(range), TINY), range);
    for (size_t at = 0; at < count; at++)
        shares[at] = (voxels[at] - from) / divisor;
    for (size_t at = 0; at < count; at++) {
        int32_t bits = (int32_t)load_u32(shares + at); /* Held within FLT_MIN and 1. */
        bits = bits > 0x00800000 ? bits : 0x00800000;
        bits = bits < 0x3F800000 ? bits : 0x3F800000;
        powers[at] = gamma * logarithm2(load_f32(&bits));
    }
    for (size_t at = 0; at < count; at++)
        powers[at] = power2(powers[at]);
    for (size_t at = 0; at < count; at++) {
        float curved = select_float(shares[at] > 0, powers[at], 0) * range + from;
        voxels[at] = select_float(fabsf(voxels[at]) <= FLT_MAX, curved, voxels[at]);
    }
}

INTENSITY_STEP(gamma) {
    float gamma = step->values[0];
    bool invert = step->values[1];
    if (gamma < 0)
        return BAD_PLAN;
    Summary before = summarise(image);
    float from = invert ? before.max : before.min, to = invert ? before.min : before.max;
    for (size_t at = 0; at < image->count; at += BLOCK)
        gamma_curve(image->voxels + at, min64(BLOCK, image->count - at), from, to - from, gamma);
    Summary after = summarise(image);
    float factor = before.deviation / fmaxf(after.deviation, TINY);
    stretch(image, after.mean, factor, before.mean, -INFINITY, INFINITY);
    return OK;
}

/* Box and Muller's method, from two hashes of the voxel's number. */
static VECTORISED(void, add_noise,
                  (float *restrict voxels, uint32_t first, int32_t count, uint32_t seed,
                   float sigma),
                  (voxels, first, count, seed, sigma)) {
    uint32_t hashes[BLOCK];
    float radii[BLOCK];
    for (int32_t at = 0; at < count; at++)
        hashes[at] = hash32(hash32(first + at) + seed);
    for (int32_t at = 0; at < count; at++)
        radii[at] = logarithm2((float)((int32_t)(hashes[at] >> 8) + 1) * 0x1p-24f);
    for (int32_t at = 0; at < count; at++) {
        radii[at] = sqrtf(radii[at] * -1.38629436f);
        hashes[at] = hash32(hashes[at] ^ seed);
    }
    for (int32_t at = 0; at < count; at++) {
        float angle = (float)((int32_t)hashes[at] >> 8) * (0x1p-23f * 1.57079633f),
              square = angle * angle;
        float sum = ((2.7557319e-6f * square - 1.9841270e-4f) * square + 8.3333333e-3f) * square;
        float sine = ((sum - 0.16666667f) * square + 1) * angle;
        voxels[at] += radii[at] * sine * sigma;
    }
}

INTENSITY_STEP(noise) {
    for (size_t at = 0; at < image->count; at += BLOCK)
        add_noise(image->voxels + at, at, min64(BLOCK, image->count - at), step->seed,
                  step->values[0]);
    return OK;
}
