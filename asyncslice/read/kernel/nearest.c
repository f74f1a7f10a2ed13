/* Sampling by nearest neighbour, which keeps the type of the box. */
#include "points.h"

INLINE void fetch_each(uint8_t *restrict out, const uint8_t *restrict voxels,
                       const uint32_t *indices, size_t count, size_t item_size) {
#pragma GCC unroll 8
    for (size_t at = 0; at < count; at++)
        memcpy(out + at * item_size, voxels + indices[at] * item_size, item_size);
}

#define fetch_bytes_portable(...) fetch_each(__VA_ARGS__, 1)

#ifdef VECTOR_NAME
/* Several labels make one store. */
VECTOR static void fetch_bytes_vector(uint8_t *restrict out, const uint8_t *restrict voxels,
                                      const uint32_t *indices, size_t count) {
    typedef uint32_t Quarters OF_SIZE(16);
    for (size_t at = 0, chosen[LANES]; at < count; at += LANES) {
        load_indices(chosen, indices + at);
        Bytes16 bytes = (Bytes16)(Quarters){load_u32(voxels + chosen[0])};
        for (size_t lane = 1; lane < LANES; lane++)
            bytes[lane] = voxels[chosen[lane]];
        memcpy(out + at, &bytes, LANES);
    }
}
#endif

void sample_nearest(const Box *box, const Line *line, size_t first, size_t count, void *out) {
    Points points;
    find_points(&points, box, line, first, count, false);
    size_t size = type_size(box->type);
    if (size == 1)
        CHOOSE(fetch_bytes, out, box->data, points.indices, count);
    else
        FOR_SIZE(size, fetch_each, out, box->data, points.indices, count);
}
