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

/* Spelt out as vectors, since Clang would take most of these points one by one. */
typedef uint32_t Unsigneds __attribute__((vector_size(32), aligned(4)));
typedef int32_t Integers __attribute__((vector_size(32), aligned(4)));
typedef float Floats __attribute__((vector_size(32), aligned(4)));

INLINE void find_coordinates(Integers *out, Track track, size_t at, bool clamps) {
    Integers values = (Integers)(*(const Unsigneds *)(track.terms + at) + track.base);
    if (clamps) {
        Integers excess = (values & ~(values >> 31)) - track.last;
        values = (excess & excess >> 31) + track.last;
    }
    *out = values;
}

INLINE void store_fractions(float *out, const Integers *coordinates, int32_t bits, float unit) {
    *(Floats *)out = __builtin_convertvector(*coordinates & ((1 << bits) - 1), Floats) * unit;
}

/* The points of a straight line lie between its ends, so mostly none needs to be held in the box.
 */
INLINE bool ends_in_box(const Line *line, size_t first, size_t count, bool planar) {
    bool inside = line->straight;
    for (Axis axis = planar ? ROW : SLICE; axis < 3; axis++) {
        Track along = track(line, axis, first);
        inside &= (along.terms[0] + along.base <= (uint32_t)along.last) &
                  (along.terms[count - 1] + along.base <= (uint32_t)along.last);
    }
    return inside;
}

/* The index in the box of the voxel at or before each point, and how far beyond it the point is. */
typedef struct {
    _Alignas(32) uint32_t places[LINE_BLOCK];
    float fractions[3][LINE_BLOCK];
} Points;

INLINE void find_each(Points *restrict points, const Box *box, const Line *line, size_t first,
                      size_t from, size_t end, bool planar, bool with_fractions, bool clamps) {
    Track z = track(line, SLICE, first), y = track(line, ROW, first),
          x = track(line, COLUMN, first);
    int32_t bits = line->fraction_bits;
    int32_t slice_stride = box->slice_stride, row_stride = box->row_stride;
    float unit = line->unit;
    for (size_t at = from; at < end; at += 8) {
        Integers slices, rows, columns;
        find_coordinates(&rows, y, at, clamps);
        find_coordinates(&columns, x, at, clamps);
        Integers places = (rows >> bits) * row_stride + (columns >> bits);
        if (planar) {
            places += (int32_t)(z.base >> bits) * slice_stride;
        } else {
            find_coordinates(&slices, z, at, clamps);
            places += (slices >> bits) * slice_stride;
        }
        *(Integers *)(points->places + at) = places;
        if (!with_fractions)
            continue;
        if (!planar)
            store_fractions(points->fractions[SLICE] + at, &slices, bits, unit);
        store_fractions(points->fractions[ROW] + at, &rows, bits, unit);
        store_fractions(points->fractions[COLUMN] + at, &columns, bits, unit);
    }
}

/* The last vector may go beyond the line's end. */
INLINE void find_all(Points *points, const Box *box, const Line *line, size_t first, size_t count,
                     bool planar, bool with_fractions) {
    size_t inside = ends_in_box(line, first, count, planar) ? count - count % 8 : 0;
    find_each(points, box, line, first, 0, inside, planar, with_fractions, false);
    find_each(points, box, line, first, inside, count, planar, with_fractions, true);
}

INLINE void find_points_loop(Points *points, const Box *box, const Line *line, size_t first,
                             size_t count, bool with_fractions) {
    if (line->planar && with_fractions)
        find_all(points, box, line, first, count, true, true);
    else if (line->planar)
        find_all(points, box, line, first, count, true, false);
    else if (with_fractions)
        find_all(points, box, line, first, count, false, true);
    else
        find_all(points, box, line, first, count, false, false);
}
VECTORISED(find_points,
           (Points * points, const Box *box, const Line *line, size_t first, size_t count,
            bool with_fractions),
           (points, box, line, first, count, with_fractions));

/* Loads are what sampling waits for, so each one brings two places. */
INLINE void load_places(size_t eight[8], const uint32_t *places) {
    for (size_t at = 0; at < 8; at += 2) {
        uint64_t two = load_u64(places + at);
        __asm__("" : "+r"(two)); /* Keeps the compiler from splitting the load. */
        eight[at] = (uint32_t)two;
        eight[at + 1] = two >> 32;
    }
}

INLINE void fetch_each(uint8_t *restrict out, const uint8_t *restrict voxels,
                       const uint32_t *places, size_t count, size_t item_size) {
#pragma GCC unroll 8
    for (size_t at = 0; at < count; at++)
        memcpy(out + at * item_size, voxels + places[at] * item_size, item_size);
}

/* Eight labels make one store. */
static void fetch_bytes_portable(uint8_t *restrict out, const uint8_t *restrict voxels,
                                 const uint32_t *places, size_t count) {
    for (size_t at = 0, eight[8]; at < count; at += 8) {
        load_places(eight, places + at);
        uint64_t bytes = 0;
        for (size_t place = 0; place < 8; place++)
            bytes |= (uint64_t)voxels[eight[place]] << 8 * place;
        memcpy(out + at, &bytes, sizeof bytes);
    }
}

#ifdef AVX2
AVX2 static void fetch_bytes_avx2(uint8_t *restrict out, const uint8_t *restrict voxels,
                                  const uint32_t *places, size_t count) {
    for (size_t at = 0, eight[8]; at < count; at += 8) {
        load_places(eight, places + at);
        __v16qu bytes = (__v16qu)_mm_cvtsi32_si128((int32_t)load_u32(voxels + eight[0]));
        for (size_t place = 1; place < 8; place++)
            bytes[place] = voxels[eight[place]];
        _mm_storel_epi64((void *)(out + at), (__m128i)bytes);
    }
}
#endif

void sample_nearest(const Box *box, const Line *line, size_t first, size_t count, void *out) {
    Points points;
    find_points(&points, box, line, first, count, false);
    size_t size = type_size(box->type);
    if (size == 1)
        CHOOSE(fetch_bytes)(out, box->data, points.places, count);
    else if (size == 2)
        fetch_each(out, box->data, points.places, count, 2);
    else if (size == 4)
        fetch_each(out, box->data, points.places, count, 4);
    else
        fetch_each(out, box->data, points.places, count, 8);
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

INLINE void mix_points(const Box *box, const Points *points, size_t count, bool planar,
                       float *restrict out, Type type) {
    for (size_t at = 0; at < count; at++) {
        size_t place = points->places[at];
        float down = points->fractions[ROW][at], across = points->fractions[COLUMN][at];
        out[at] = mix_slice(box, place, down, across, type);
        if (!planar)
            out[at] = mix(out[at], mix_slice(box, place + box->slice_stride, down, across, type),
                          points->fractions[SLICE][at]);
    }
}

static void interpolate_portable(const Box *box, const Points *points, size_t count, bool planar,
                                 float *out) {
    if (box->type == F32)
        mix_points(box, points, count, planar, out, F32);
    else if (box->type == I16)
        mix_points(box, points, count, planar, out, I16);
    else
        mix_points(box, points, count, planar, out, U16);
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

/* Eight points' neighbours on their left and right. One load holds both of a 16-bit type. */
typedef struct {
    __m256i left, right;
} Pairs;

AVX2 INLINE Pairs fetch_pairs(const uint8_t *row, const size_t places[8], Type type) {
    if (type == F32)
        return (Pairs){fetch_eight(row, places, 4), fetch_eight(row + 4, places, 4)};
    return (Pairs){.left = fetch_eight(row, places, 2)};
}

AVX2 INLINE __m256 mix_pairs(Pairs pairs, __m256 across, Type type) {
    __m256i both = pairs.left;
    if (type == F32)
        return mix_eight((__m256)pairs.left, (__m256)pairs.right, across, type);
    if (type == U16)
        return mix_eight(_mm256_cvtepi32_ps(_mm256_and_si256(both, _mm256_set1_epi32(0xFFFF))),
                         _mm256_cvtepi32_ps(_mm256_srli_epi32(both, 16)), across, type);
    __m256i first = _mm256_madd_epi16(both, _mm256_set1_epi32(1));
    __m256i rise = _mm256_madd_epi16(both, _mm256_set1_epi32(1 << 16 | (uint16_t)-1));
    return _mm256_cvtepi32_ps(first) + across * _mm256_cvtepi32_ps(rise);
}

/* Above and below in the nearer slice, and then in the farther one. */
typedef struct {
    Pairs rows[4];
} Neighbours;

AVX2 INLINE Neighbours fetch_neighbours(const uint8_t *const origins[4], const uint32_t *places,
                                        bool planar, Type type) {
    size_t eight[8];
    load_places(eight, places);
    Neighbours neighbours = {0};
    for (int row = 0; row < (planar ? 2 : 4); row++)
        neighbours.rows[row] = fetch_pairs(origins[row], eight, type);
    return neighbours;
}

AVX2 INLINE __m256 mix_neighbours(Neighbours neighbours, const Points *points, size_t at,
                                  bool planar, Type type) {
    const Pairs *rows = neighbours.rows;
    __m256 down = _mm256_load_ps(points->fractions[ROW] + at);
    __m256 across = _mm256_load_ps(points->fractions[COLUMN] + at);
    __m256 near =
        mix_eight(mix_pairs(rows[0], across, type), mix_pairs(rows[1], across, type), down, type);
    if (planar)
        return near;
    __m256 far =
        mix_eight(mix_pairs(rows[2], across, type), mix_pairs(rows[3], across, type), down, type);
    return mix_eight(near, far, _mm256_load_ps(points->fractions[SLICE] + at), type);
}

/* The compiler must forget how this address came about, or it works it out again for each load. */
INLINE const uint8_t *box_origin(const Box *box, size_t slices, size_t rows) {
    const uint8_t *origin =
        box->data + (slices * box->slice_stride + rows * box->row_stride) * type_size(box->type);
    __asm__("" : "+r"(origin));
    return origin;
}

/* It fetches one vector ahead, or mixing would clog the processor while it waits for voxels. */
AVX2 INLINE void mix_vectors(const Box *box, const Points *points, size_t count, bool planar,
                             float *restrict out, Type type) {
    const uint8_t *origins[] = {box_origin(box, 0, 0), box_origin(box, 0, 1), box_origin(box, 1, 0),
                                box_origin(box, 1, 1)};
    Neighbours present = fetch_neighbours(origins, points->places, planar, type);
    size_t at = 0;
    for (; at + 8 < count; at += 8) {
        Neighbours next = fetch_neighbours(origins, points->places + at + 8, planar, type);
        _mm256_storeu_ps(out + at, mix_neighbours(present, points, at, planar, type));
        present = next;
    }
    _mm256_storeu_ps(out + at, mix_neighbours(present, points, at, planar, type));
}

AVX2 INLINE void mix_vectors_of(const Box *box, const Points *points, size_t count, bool planar,
                                float *out, Type type) {
    if (planar)
        mix_vectors(box, points, count, true, out, type);
    else
        mix_vectors(box, points, count, false, out, type);
}

AVX2 static void interpolate_avx2(const Box *box, const Points *points, size_t count, bool planar,
                                  float *out) {
    if (box->type == F32)
        mix_vectors_of(box, points, count, planar, out, F32);
    else if (box->type == I16)
        mix_vectors_of(box, points, count, planar, out, I16);
    else
        mix_vectors_of(box, points, count, planar, out, U16);
}
#endif

void sample_linear(const Box *box, const Line *line, size_t first, size_t count, float *out) {
    Points points;
    find_points(&points, box, line, first, count, true);
    CHOOSE(interpolate)(box, &points, count, line->planar, out);
}
