/* On x86-64, values that this process will not read are written past the cache, which spares
 * fetching the memory that they replace. Arm's cores notice such writes by themselves. */
#include "values.h"

#ifdef __x86_64__
/* Streaming waits at each new page for its address to be translated, which is slow in a virtual
 * machine. A prefetch has that done ahead of time, and cannot fault. */
INLINE void translate_ahead(const void *out, size_t size) {
    enum { PAGE = 4096, AHEAD = 3 * PAGE };
    uintptr_t start = (uintptr_t)out + AHEAD;
    for (uintptr_t at = start | (PAGE - 1); at < start + size; at += PAGE)
        __builtin_prefetch((const void *)at, 0, 0);
}

/* Only whole cache lines are streamed: part of one would be written to memory on its own. */
VECTOR static void stream_copy(uint8_t *restrict out, const uint8_t *restrict in, size_t size) {
    translate_ahead(out, size);
    size_t done = min64(size, -(uintptr_t)out % CACHE_LINE);
    if (done)
        memcpy(out, in, done);
    for (; done + CACHE_LINE <= size; done += CACHE_LINE)
        for (size_t half = done; half < done + CACHE_LINE; half += VECTOR_SIZE)
            _mm256_stream_si256((__m256i *)(out + half), _mm256_loadu_si256((void *)(in + half)));
    if (done < size)
        memcpy(out + done, in + done, size - done);
}

VECTOR INLINE __m256 load_eight(const uint8_t *in, Type type) {
    if (type == F32)
        return _mm256_loadu_ps((const float *)in);
    return _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(_mm_loadu_si128((void *)in)));
}

/* The usual images take one loop, so that dividing overlaps with writing to memory. Gives the
 * number of values that it took. */
VECTOR INLINE size_t stream_normalized(const Converter *converter, uint8_t *out, const uint8_t *in,
                                       size_t count, Type type) {
    const Output *output = converter->output;
    float shift = converter->shift, offset = (float)output->offset, range = (float)output->range;
    __m256 low = _mm256_set1_ps((float)output->low), high = _mm256_set1_ps((float)output->high);
    count -= count % (CACHE_LINE / sizeof(float));
    translate_ahead(out, count * sizeof(float));
    for (size_t at = 0; at < count; at += LANES) {
        __m256 values = (load_eight(in + at * type_size(type), type) + shift - offset) / range;
        _mm256_stream_ps((float *)out + at, _mm256_min_ps(high, _mm256_max_ps(low, values)));
    }
    return count;
}

/* Inlined, it would take registers from the loop above. */
__attribute__((noinline)) static void stream_blocks(const Converter *converter, uint8_t *out,
                                                    const uint8_t *in, size_t done, size_t count) {
    _Alignas(CACHE_LINE) uint8_t buffer[4096];
    size_t in_size = type_size(converter->from), out_size = type_size(converter->to);
    for (size_t taken; done < count; done += taken) {
        taken = min64(sizeof buffer / out_size, count - done);
        convert_in_cache(converter, buffer, in + done * in_size, taken);
        stream_copy(out + done * out_size, buffer, taken * out_size);
    }
}

VECTOR static void stream(const Converter *converter, uint8_t *out, const uint8_t *in,
                          size_t count) {
    if (only_copies(converter))
        return stream_copy(out, in, count * type_size(converter->to));
    size_t done = 0;
    bool takes_one_loop = only_normalizes(converter) && (uintptr_t)out % CACHE_LINE == 0;
    if (takes_one_loop && converter->from == I16)
        done = stream_normalized(converter, out, in, count, I16);
    else if (takes_one_loop && converter->from == F32)
        done = stream_normalized(converter, out, in, count, F32);
    if (done < count)
        stream_blocks(converter, out, in, done, count);
}
#endif

void convert(const Converter *converter, uint8_t *out, const uint8_t *in, size_t count) {
#ifdef __x86_64__
    if (converter->bypass_cache && use_vectors)
        return stream(converter, out, in, count);
#endif
    convert_in_cache(converter, out, in, count);
}

void stream_fence(void) {
#ifdef __x86_64__
    _mm_sfence();
#endif
}
