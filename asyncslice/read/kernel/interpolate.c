/* Sampling a line of points: find where each lies in the box, fetch its voxels, and mix those. */
#include "resample.h"

Type box_type(const Output *output, Type stored) {
    if (output->flags & NEAREST || stored == U16)
        return stored;
    return stored <= I16 ? I16 : F32;
}

/* One axis of a line, from some point on. */
typedef struct {
    const uint32_t *terms;
    uint32_t base;
    int32_t last;
} Track;

INLINE Track track(const Line *line, Axis axis, size_t first) {
    return (Track){line->terms[axis] + first, line->base[axis], line->last[axis]};
}

INLINE int32_t coordinate(Track track, size_t at) {
    int32_t value = (int32_t)(track.terms[at] + track.base);
    value = value < 0 ? 0 : value;
    return value < track.last ? value : track.last;
}

/* The index in the box of the voxel at or before each point, for whole vectors of points. */
INLINE void find_places_loop(uint32_t *restrict places, const Box *box, const Line *line,
                             size_t first, size_t count) {
    Track z = track(line, SLICE, first), y = track(line, ROW, first),
          x = track(line, COLUMN, first);
    int32_t bits = line->fraction_bits, slice = box->slice_stride, row = box->row_stride;
    count = (count + 7) / 8 * 8;
    if (line->planar)
        for (size_t at = 0, start = (z.base >> bits) * slice; at < count; at++)
            places[at] =
                (uint32_t)start + (coordinate(y, at) >> bits) * row + (coordinate(x, at) >> bits);
    else
        for (size_t at = 0; at < count; at++)
            places[at] = (coordinate(z, at) >> bits) * slice + (coordinate(y, at) >> bits) * row +
                         (coordinate(x, at) >> bits);
}
VECTORISED(find_places,
           (uint32_t *places, const Box *box, const Line *line, size_t first, size_t count),
           (places, box, line, first, count));

INLINE void fetch_each(uint8_t *restrict out, const uint8_t *restrict voxels,
                       const uint32_t *places, size_t count, size_t item_size) {
#pragma GCC unroll 8
    for (size_t at = 0; at < count; at++)
        memcpy(out + at * item_size, voxels + places[at] * item_size, item_size);
}

void sample_nearest(const Box *box, const Line *line, size_t first, size_t count, void *out) {
    _Alignas(32) uint32_t places[LINE_BLOCK];
    find_places(places, box, line, first, count);
    size_t size = type_size(box->type);
    if (size == 1)
        fetch_each(out, box->data, places, count, 1);
    else if (size == 2)
        fetch_each(out, box->data, places, count, 2);
    else if (size == 4)
        fetch_each(out, box->data, places, count, 4);
    else
        fetch_each(out, box->data, places, count, 8);
}

/* A neighbour of weight 0 may be NaN, or lie outside the box, and must not count. */
INLINE float mix(float first, float second, float fraction) {
    return fraction == 0 ? first : first + fraction * (second - first);
}

INLINE float voxel(const Box *box, size_t place, Type type) {
    return type == F32   ? ((const float *)box->data)[place]
           : type == I16 ? (float)((const int16_t *)box->data)[place]
                         : (float)((const uint16_t *)box->data)[place];
}

INLINE float mix_slice(const Box *box, size_t place, float down, float across, Type type) {
    size_t below = place + box->row_stride;
    return mix(mix(voxel(box, place, type), voxel(box, place + 1, type), across),
               mix(voxel(box, below, type), voxel(box, below + 1, type), across), down);
}

INLINE void mix_points(const Box *box, const Line *line, size_t first, size_t count,
                       const uint32_t *places, float *restrict out, Type type) {
    int32_t mask = (1 << line->fraction_bits) - 1;
    for (size_t at = 0; at < count; at++) {
        float fractions[3];
        for (Axis axis = line->planar ? ROW : SLICE; axis < 3; axis++)
            fractions[axis] = (float)(coordinate(track(line, axis, first), at) & mask) * line->unit;
        out[at] = mix_slice(box, places[at], fractions[ROW], fractions[COLUMN], type);
        if (!line->planar) {
            size_t behind = (size_t)places[at] + box->slice_stride;
            out[at] = mix(out[at], mix_slice(box, behind, fractions[ROW], fractions[COLUMN], type),
                          fractions[SLICE]);
        }
    }
}

static void interpolate_portable(const Box *box, const Line *line, size_t first, size_t count,
                                 const uint32_t *places, float *out) {
    if (box->type == F32)
        mix_points(box, line, first, count, places, out, F32);
    else if (box->type == I16)
        mix_points(box, line, first, count, places, out, I16);
    else
        mix_points(box, line, first, count, places, out, U16);
}

#ifdef AVX2
/* Eight loads of 32 bits. A gather instruction is no faster, and on some processors much slower. */
AVX2 INLINE __m256i fetch_eight(const uint8_t *voxels, const size_t places[8], size_t item_size) {
#define LANE(at) _mm256_set1_epi32((int32_t)load_u32(voxels + places[at] * item_size))
#define PAIR(at) _mm256_blend_epi32(LANE(at), LANE(at + 1), 0xAA)
    return _mm256_blend_epi32(_mm256_blend_epi32(PAIR(0), PAIR(2), 0xCC),
                              _mm256_blend_epi32(PAIR(4), PAIR(6), 0xCC), 0xF0);
#undef PAIR
#undef LANE
}

AVX2 INLINE __m256 mix_eight(__m256 first, __m256 second, __m256 fractions, Type type) {
    __m256 mixed = first + fractions * (second - first);
    if (type != F32)
        return mixed;
    return _mm256_blendv_ps(mixed, first, _mm256_cmp_ps(fractions, (__m256){0}, _CMP_EQ_OQ));
}

/* One load holds both neighbours of a 16-bit type. */
AVX2 INLINE __m256 mix_eight_across(const uint8_t *row, const size_t places[8], __m256 across,
                                    Type type) {
    if (type == F32)
        return mix_eight((__m256)fetch_eight(row, places, 4),
                         (__m256)fetch_eight(row + 4, places, 4), across, type);
    __m256i pairs = fetch_eight(row, places, 2);
    __m256i first = type == I16 ? _mm256_madd_epi16(pairs, _mm256_set1_epi32(1))
                                : _mm256_and_si256(pairs, _mm256_set1_epi32(0xFFFF));
    __m256i second = type == I16 ? _mm256_srai_epi32(pairs, 16) : _mm256_srli_epi32(pairs, 16);
    return mix_eight(_mm256_cvtepi32_ps(first), _mm256_cvtepi32_ps(second), across, type);
}

AVX2 INLINE __m256 mix_eight_in_slice(const uint8_t *slice, size_t row_size, const size_t places[8],
                                      __m256 down, __m256 across, Type type) {
    return mix_eight(mix_eight_across(slice, places, across, type),
                     mix_eight_across(slice + row_size, places, across, type), down, type);
}

AVX2 INLINE __m256 eight_fractions(Track track, size_t at, int32_t mask, float unit) {
    __m256i values = _mm256_loadu_si256((const void *)(track.terms + at));
    values = _mm256_add_epi32(values, _mm256_set1_epi32((int32_t)track.base));
    values = _mm256_max_epi32(values, _mm256_setzero_si256());
    values = _mm256_min_epi32(values, _mm256_set1_epi32(track.last));
    return _mm256_cvtepi32_ps(values & _mm256_set1_epi32(mask)) * unit;
}

AVX2 INLINE void mix_vectors(const Box *box, const Line *line, size_t first, size_t count,
                             const uint32_t *places, float *restrict out, Type type, bool planar) {
    Track z = track(line, SLICE, first), y = track(line, ROW, first),
          x = track(line, COLUMN, first);
    const uint8_t *front = box->data, *back = front + box->slice_stride * type_size(type);
    size_t row_size = box->row_stride * type_size(type);
    int32_t mask = (1 << line->fraction_bits) - 1;
    float unit = line->unit;
    for (size_t at = 0; at < count; at += 8) {
        const uint32_t *next = places + at;
        size_t eight[] = {next[0], next[1], next[2], next[3], next[4], next[5], next[6], next[7]};
        __m256 down = eight_fractions(y, at, mask, unit),
               across = eight_fractions(x, at, mask, unit);
        __m256 values = mix_eight_in_slice(front, row_size, eight, down, across, type);
        if (!planar)
            values =
                mix_eight(values, mix_eight_in_slice(back, row_size, eight, down, across, type),
                          eight_fractions(z, at, mask, unit), type);
        _mm256_storeu_ps(out + at, values);
    }
}

AVX2 INLINE void mix_vectors_of(const Box *box, const Line *line, size_t first, size_t count,
                                const uint32_t *places, float *out, Type type) {
    if (line->planar)
        mix_vectors(box, line, first, count, places, out, type, true);
    else
        mix_vectors(box, line, first, count, places, out, type, false);
}

AVX2 static void interpolate_avx2(const Box *box, const Line *line, size_t first, size_t count,
                                  const uint32_t *places, float *out) {
    if (box->type == F32)
        mix_vectors_of(box, line, first, count, places, out, F32);
    else if (box->type == I16)
        mix_vectors_of(box, line, first, count, places, out, I16);
    else
        mix_vectors_of(box, line, first, count, places, out, U16);
}
#endif

void sample_linear(const Box *box, const Line *line, size_t first, size_t count,
                   float out[LINE_BLOCK]) {
    _Alignas(32) uint32_t places[LINE_BLOCK];
    find_places(places, box, line, first, count);
    CHOOSE(interpolate)(box, line, first, count, places, out);
}
