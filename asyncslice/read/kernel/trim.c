/* Most of a label map is background, and much of a CT is air that lies below its window. Where
 * that is delivered just as padding is, the blank margins of a box need no sampling. */
#include "resample.h"

/* Columns are given up this many at a time, since one takes as long to test as a whole vector. */
enum { STRIP = 16 };

/* Blank voxels are those up to `limit` in a box of I16, or else those that are 0. */
typedef struct {
    bool has_limit;
    int16_t limit;
} Blank;

static bool is_like_padding(const Converter *converter, const void *value) {
    uint64_t delivered = 0;
    convert(converter, (uint8_t *)&delivered, value, 1, false);
    return delivered == converter->padding;
}

/* Interpolation stays between its voxels, and converting keeps or reverses their order. So what
 * holds at both ends of a range of voxels holds for every value that is sampled from them. */
static bool find_limit(const Converter *converter, int16_t *limit) {
    if (!is_like_padding(converter, &(float){INT16_MIN}))
        return false;
    *limit = INT16_MIN;
    for (int32_t step = 1 << 15; step; step /= 2)
        if (is_like_padding(converter, &(float){*limit + step}))
            *limit = (int16_t)(*limit + step);
    return true;
}

INLINE bool is_blank_row(const uint8_t *row, int64_t size, Blank blank) {
    int16_t greatest_voxel = INT16_MIN;
    uint8_t bits = 0;
    if (blank.has_limit)
        for (int64_t at = 0; at < size / 2; at++) {
            int16_t voxel = (int16_t)load_u16(row + 2 * at);
            greatest_voxel = voxel > greatest_voxel ? voxel : greatest_voxel;
        }
    else
        for (int64_t at = 0; at < size; at++)
            bits |= row[at];
    return !bits && greatest_voxel <= blank.limit;
}

INLINE void test_blank_loop(const Box *box, const Extent *part, Blank blank, bool *is_blank) {
    int64_t item_size = type_size(box->type), width = part->end[COLUMN] - part->first[COLUMN];
    *is_blank = false;
    for (int64_t slice = part->first[SLICE]; slice < part->end[SLICE]; slice++)
        for (int64_t row = part->first[ROW]; row < part->end[ROW]; row++) {
            int64_t place = slice * box->slice_stride + row * box->row_stride + part->first[COLUMN];
            if (!is_blank_row(box->data + place * item_size, width * item_size, blank))
                return;
        }
    *is_blank = true;
}
VECTORISED(test_blank, (const Box *box, const Extent *part, Blank blank, bool *is_blank),
           (box, part, blank, is_blank));

/* Moves one face of the extent inwards, for as long as it leaves only blank voxels behind. */
static void trim_face(const Box *box, Blank blank, Extent *extent, Axis axis, bool from_end) {
    int64_t *first = extent->first + axis, *end = extent->end + axis;
    for (bool is_blank; *first < *end;) {
        int64_t step = least(axis == COLUMN ? STRIP : 1, *end - *first);
        Extent layer = *extent;
        layer.first[axis] = from_end ? *end - step : *first;
        layer.end[axis] = layer.first[axis] + step;
        test_blank(box, &layer, blank, &is_blank);
        if (!is_blank)
            return;
        *(from_end ? end : first) += from_end ? -step : step;
    }
}

void trim_blank(const Box *box, const Converter *converter, Extent *extent) {
    bool nearest = converter->output->flags & NEAREST;
    Blank blank = {.has_limit = !nearest};
    if (nearest ? !is_like_padding(converter, &(uint64_t){0})
                : box->type != I16 || !find_limit(converter, &blank.limit))
        return;
    for (Axis axis = 0; axis < 3; axis++) {
        trim_face(box, blank, extent, axis, false);
        trim_face(box, blank, extent, axis, true);
    }
    /* Interpolation carries a voxel's value into its neighbours. */
    for (Axis axis = 0; axis < 3 && !nearest; axis++) {
        extent->first[axis]--;
        extent->end[axis]++;
    }
}
