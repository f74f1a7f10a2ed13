/* From stored values to delivered ones: map classes, or scale and normalise; then cast. */
#pragma once

#include "common.h"

/* Integers wrap. Floats become the nearest integer in range, and NaN becomes 0. */
void cast(void *restrict out, Type to, const void *restrict in, Type from, size_t count);

INLINE bool fits_float32(Type type) { return type <= I16 || type == F16 || type == F32; }

typedef struct {
    const Output *output;
    const ClassEntry *classes;
    Type from, to;
    bool unchanged, scales_in_float64, has_byte_table, bypass_cache;
    float shift;         /* What is added to a value in float32. */
    float zero_stand_in; /* With KEEP_ZEROS, for a value that is not 0 but is normalised to it. */
    uint64_t padding;    /* The bits of one delivered value. */
    int byte_table_rows;
    uint8_t byte_table[256];
} Converter;

void converter_init(Converter *converter, const Plan *plan, const Output *output, Type from,
                    Type to, bool bypass_cache);
/* One that changes only the type. */
void converter_for_cast(Converter *converter, Type from, Type to, bool bypass_cache);

INLINE bool only_copies(const Converter *converter) {
    return converter->unchanged && converter->from == converter->to;
}

/* Whether values are normalised in float32 and delivered so, as nearly all images are. */
INLINE bool only_normalizes(const Converter *converter) {
    return converter->to == F32 && !converter->scales_in_float64 &&
           (converter->output->flags & (NORMALIZE | MAP_CLASSES | KEEP_ZEROS)) == NORMALIZE;
}

/* `in` need not be aligned. Other processors see what bypassed the cache after `stream_fence`. */
void convert(const Converter *converter, uint8_t *out, const uint8_t *in, size_t count);
void stream_fence(void);
/* The same, whatever `bypass_cache` says. */
void convert_in_cache(const Converter *converter, uint8_t *out, const uint8_t *in, size_t count);
/* As `convert`, but the last value goes first. */
void convert_mirrored(const Converter *converter, uint8_t *out, const uint8_t *in, size_t count);
bool converts_to_padding(const Converter *converter, const void *value);
/* Writes `count` items of `size` bytes, each the low end of `bits`. */
void fill(void *out, uint64_t bits, size_t count, size_t size);
