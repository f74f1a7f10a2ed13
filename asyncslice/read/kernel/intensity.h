/* The steps that change a normalised float32 image. */
#pragma once

#include "common.h"

/* `voxels` is scratch memory, which a step may exchange for other. */
typedef struct {
    float *voxels;
    const int32_t *shape;
    size_t count;
} Image;

typedef Status (*StepFunction)(Image *image, const Step *step);

typedef struct StepEntry {
    const char *name;
    StepFunction apply;
    struct StepEntry *next;
} StepEntry;

/* A list in the order of their names. */
extern StepEntry *registered_steps;

void register_step(StepEntry *entry);
uint32_t step_kind(const StepEntry *entry);
/* NULL if no step is of this kind. */
StepFunction find_step(uint32_t kind);

/* Begins the definition of a step's function, and registers it under the step's name when the
 * library is loaded. The step's class in augment/intensity.py says what its values are. */
#define INTENSITY_STEP(name)                                                                       \
    static Status name##_step(Image *image, const Step *step);                                     \
    __attribute__((constructor)) static void register_##name(void) {                               \
        static StepEntry entry = {#name, name##_step, NULL};                                       \
        register_step(&entry);                                                                     \
    }                                                                                              \
    static Status name##_step(Image *image, const Step *step)

INLINE bool is_between(float value, float low, float high) { return low <= value && value <= high; }

/* MurmurHash3's last step. */
INLINE uint32_t hash32(uint32_t key) {
    key = (key ^ key >> 16) * 0x85EBCA6B;
    key = (key ^ key >> 13) * 0xC2B2AE35;
    return key ^ key >> 16;
}

/* A seed's random number from 0 to 1, by its index. */
INLINE float uniform(uint32_t seed, uint32_t index) {
    return (float)(int32_t)(hash32(hash32(index) + seed) >> 8) * 0x1p-24f;
}

/* A choice made with bits, which the compiler cannot turn into a branch that stops vector code. */
INLINE float select_float(bool condition, float yes, float no) {
    uint32_t mask = -(uint32_t)condition, bits = (load_u32(&yes) & mask) | (load_u32(&no) & ~mask);
    return load_f32(&bits);
}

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

Status apply_steps(Image *image, const Step *steps, int32_t count, bool keeps_zeros);
