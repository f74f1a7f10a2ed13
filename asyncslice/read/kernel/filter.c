/* The steps that mix neighbours, one axis at a time: each new voxel is a weighted sum of old ones.
 */
#include <math.h>

#include "intensity.h"

enum { MAX_TAPS = 2 * (3 * MAX_SIGMA) + 1, BLOCK = 1024 };

/* For each index along the axis, `taps` old indices and their weights. Where `slides`, every index
 * has the same weights, and the old indices of index i are those from `sources[i]` on. */
typedef struct {
    int64_t size, taps;
    bool slides;
    int32_t *sources;
    float *weights;
} Filter;

static VECTORISED(void, weigh,
                  (float *restrict out, const float *const *rows, const float *weights,
                   int64_t taps, int64_t count),
                  (out, rows, weights, taps, count)) {
    for (int64_t first = 0; first < count; first += BLOCK) {
        int64_t end = min64(first + BLOCK, count);
        for (int64_t at = first; at < end; at++)
            out[at] = weights[0] * rows[0][at];
        int64_t tap = 1;
        for (; tap + 1 < taps; tap += 2)
            for (int64_t at = first; at < end; at++)
                out[at] =
                    out[at] + weights[tap] * rows[tap][at] + weights[tap + 1] * rows[tap + 1][at];
        if (tap < taps)
            for (int64_t at = first; at < end; at++)
                out[at] += weights[tap] * rows[tap][at];
    }
}

/* Filters across `size` rows of `length` voxels. */
static void filter_rows(const Filter *filter, float *out, const float *in, int64_t length) {
    const float *rows[MAX_TAPS];
    for (int64_t index = 0; index < filter->size; index++) {
        int64_t first = filter->slides ? index : index * filter->taps;
        for (int64_t tap = 0; tap < filter->taps; tap++)
            rows[tap] = in + filter->sources[first + tap] * length;
        const float *weights = filter->weights + (filter->slides ? 0 : first);
        weigh(out + index * length, rows, weights, filter->taps, length);
    }
}

/* Filters along one row. `buffer` holds it with its margins. */
static void slide_along_row(const Filter *filter, float *out, const float *in, float *buffer) {
    const float *rows[MAX_TAPS];
    int64_t radius = filter->taps / 2, end = radius + filter->size;
    memcpy(buffer + radius, in, filter->size * sizeof *in);
    for (int64_t at = 0; at < radius; at++) {
        buffer[at] = in[filter->sources[at]];
        buffer[end + at] = in[filter->sources[end + at]];
    }
    for (int64_t tap = 0; tap < filter->taps; tap++)
        rows[tap] = buffer + tap;
    weigh(out, rows, filter->weights, filter->taps, filter->size);
}

static void mix_along_row(const Filter *filter, float *restrict out, const float *restrict in) {
    const int32_t *sources = filter->sources;
    const float *weights = filter->weights;
    for (int64_t at = 0; at < filter->size; at++)
        out[at] =
            weights[2 * at] * in[sources[2 * at]] + weights[2 * at + 1] * in[sources[2 * at + 1]];
}

static Status apply_filter(Image *image, Axis axis, const Filter *filter) {
    float *out = scratch_alloc((image->count + filter->size + MAX_TAPS) * sizeof(float));
    if (!out)
        return NO_MEMORY;
    int64_t length = 1;
    for (Axis inner = axis + 1; inner < 3; inner++)
        length *= image->shape[inner];
    for (size_t at = 0; at < image->count; at += filter->size * length) {
        if (axis != COLUMN)
            filter_rows(filter, out + at, image->voxels + at, length);
        else if (filter->slides)
            slide_along_row(filter, out + at, image->voxels + at, out + image->count);
        else
            mix_along_row(filter, out + at, image->voxels + at);
    }
    scratch_free(image->voxels);
    image->voxels = out;
    return OK;
}

/* Mirrors an index about the first and last voxel, as often as it takes. */
static int32_t reflect(int64_t index, int64_t size) {
    int64_t period = max64(2 * (size - 1), 1), folded = (index < 0 ? -index : index) % period;
    return folded < size ? folded : period - folded;
}

static Status blur_axis(Image *image, Axis axis, float sigma) {
    if (!is_between(sigma, 0, MAX_SIGMA))
        return BAD_PLAN;
    int64_t size = image->shape[axis], radius = (int64_t)(3.0 * sigma + 0.25),
            taps = 2 * radius + 1;
    if (!radius)
        return OK;
    float weights[MAX_TAPS], sum = 0;
    for (int64_t tap = 0; tap < taps; tap++) {
        float distance = (float)(tap - radius) / sigma;
        sum += weights[tap] = power2(distance * distance * -0.72134752f);
    }
    for (int64_t tap = 0; tap < taps; tap++)
        weights[tap] /= sum;
    SCOPED int32_t *sources = scratch_alloc((size + 2 * radius) * sizeof(int32_t));
    if (!sources)
        return NO_MEMORY;
    for (int64_t at = 0; at < size + 2 * radius; at++)
        sources[at] = reflect(at - radius, size);
    return apply_filter(image, axis, &(Filter){size, taps, true, sources, weights});
}

INTENSITY_STEP(blur) {
    for (Axis axis = 0; axis < 3; axis++)
        TRY(blur_axis(image, axis, step->values[axis]));
    return OK;
}

/* Down by nearest neighbour and up again linearly, rounding as torch does. */
static Status coarsen_axis(Image *image, Axis axis, float scale) {
    if (!is_between(scale, 0, 1))
        return BAD_PLAN;
    int64_t size = image->shape[axis], coarse = max64(llrint((double)scale * size), 1);
    if (coarse == size)
        return OK;
    SCOPED int32_t *memory = scratch_alloc(2 * size * (sizeof(int32_t) + sizeof(float)));
    if (!memory)
        return NO_MEMORY;
    Filter filter = {size, 2, false, memory, (float *)(memory + 2 * size)};
    float down = (float)size / (float)coarse, up = (float)coarse / (float)size;
    for (int64_t index = 0; index < size; index++) {
        float place = fmaxf(((float)index + 0.5f) * up - 0.5f, 0), fraction = place - floorf(place);
        for (int64_t tap = 0; tap < 2; tap++) {
            float kept = (float)min64((int64_t)place + tap, coarse - 1);
            filter.sources[2 * index + tap] = min64((int64_t)((kept + 0.5f) * down), size - 1);
            filter.weights[2 * index + tap] = tap ? fraction : 1 - fraction;
        }
    }
    return apply_filter(image, axis, &filter);
}

INTENSITY_STEP(low_resolution) {
    for (Axis axis = 0; axis < 3; axis++)
        TRY(coarsen_axis(image, axis, step->values[axis]));
    return OK;
}
