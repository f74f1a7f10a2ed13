/* Where in a box the points of a line lie. */
#pragma once

#include "resample.h"

/* The index in the box of the voxel at or before each point, and how far beyond it the point is. */
typedef struct {
    _Alignas(32) uint32_t indices[LINE_BLOCK];
    float fractions[3][LINE_BLOCK];
} Points;

/* Finds up to LINE_BLOCK points from `first` on, and fills their last vector with safe indices. */
void find_points(Points *points, const Box *box, const Line *line, size_t first, size_t count,
                 bool with_fractions);

INLINE float box_voxel(const Box *box, size_t index, Type type) {
    return type == F32   ? ((const float *)box->data)[index]
           : type == I16 ? (float)((const int16_t *)box->data)[index]
                         : (float)((const uint16_t *)box->data)[index];
}

/* Calls an inline function with the box's type as its last argument, compiled for each type. */
#define FOR_BOX_TYPE(type, function, ...)                                                          \
    ((type) == F32   ? function(__VA_ARGS__, F32)                                                  \
     : (type) == I16 ? function(__VA_ARGS__, I16)                                                  \
                     : function(__VA_ARGS__, U16))

/* Loads are what sampling waits for, so each one brings two indices. */
INLINE void load_indices(size_t out[LANES], const uint32_t *indices) {
    for (size_t at = 0; at < LANES; at += 2) {
        uint64_t two = load_u64(indices + at);
        __asm__("" : "+r"(two)); /* Keeps the compiler from splitting the load. */
        out[at] = (uint32_t)two;
        out[at + 1] = two >> 32;
    }
}
