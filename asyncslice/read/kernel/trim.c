/* Most of a label map is background, and much of a CT is air that lies below its window. Where
 * that is delivered just as padding is, the blank margins and corners of a box need no
 * sampling. */
#include "resample.h"

/* So many rows are searched together, for fewer branches. */
enum { ROWS_AT_ONCE = 8 };

/* Blank voxels are those up to `limit` in a box of I16, or else those that are 0. */
typedef struct {
    bool has_limit;
    int16_t limit;
} Blank;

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

static bool find_blank(const Box *box, const Converter *converter, Blank *blank) {
    blank->has_limit = !(converter->output->flags & NEAREST);
    if (!blank->has_limit)
        return is_like_padding(converter, &(uint64_t){0});
    return box->type == I16 && find_limit(converter, &blank->limit);
}

typedef int16_t Words __attribute__((vector_size(16), aligned(1)));
typedef uint64_t Halves __attribute__((vector_size(16)));
typedef const uint8_t *Rows[ROWS_AT_ONCE];

/* Bytes that are not 0 where some row's voxel is not blank. */
INLINE Halves marks_at(const Rows rows, size_t at, Blank blank) {
    Words marks = {0};
    for (int row = 0; row < ROWS_AT_ONCE; row++) {
        Words words = *(const Words *)(rows[row] + at);
        marks |= blank.has_limit ? words > blank.limit : words;
    }
    return (Halves)marks;
}

/* The first marked byte, or `size`. The last vector may overlap the one before. */
INLINE size_t first_mark(const Rows rows, size_t size, Blank blank) {
    for (size_t done = 0; done < size; done += sizeof(Words)) {
        size_t at = least(done, size - sizeof(Words));
        Halves marks = marks_at(rows, at, blank);
        if (marks[0] | marks[1])
            return at + (marks[0] ? __builtin_ctzll(marks[0]) : 64 + __builtin_ctzll(marks[1])) / 8;
    }
    return size;
}

/* The last marked byte, where there is one. */
INLINE size_t last_mark(const Rows rows, size_t size, Blank blank) {
    for (size_t end = size;; end = greatest(end - sizeof(Words), sizeof(Words))) {
        Halves marks = marks_at(rows, end - sizeof(Words), blank);
        if (marks[0] | marks[1])
            return end - 1 -
                   (marks[1] ? __builtin_clzll(marks[1]) : 64 + __builtin_clzll(marks[0])) / 8;
    }
}

/* Widens the bounds to hold a block of voxels, given by its edges. */
INLINE void enclose(Bounds *bounds, const int64_t first[3], const int64_t end[3]) {
    int64_t low[] = {first[SLICE], first[ROW], first[COLUMN], first[ROW] + first[COLUMN],
                     first[ROW] - end[COLUMN]};
    int64_t high[] = {end[SLICE], end[ROW], end[COLUMN], end[ROW] + end[COLUMN],
                      end[ROW] - first[COLUMN]};
    for (int way = 0; way < DIRECTIONS; way++) {
        bounds->low[way] = least(bounds->low[way], low[way]);
        bounds->high[way] = greatest(bounds->high[way], high[way]);
    }
}

INLINE void enclose_rows(Bounds *body, const Box *box, const int64_t count[3], int64_t slice,
                         int64_t top, Blank blank) {
    size_t item_size = type_size(box->type), size = count[COLUMN] * item_size;
    int64_t bottom = least(top + ROWS_AT_ONCE, count[ROW]);
    Rows rows;
    for (int row = 0; row < ROWS_AT_ONCE; row++)
        rows[row] = box->data + item_size * (slice * box->slice_stride +
                                             least(top + row, bottom - 1) * box->row_stride);
    size_t left = first_mark(rows, size, blank);
    if (left < size)
        enclose(body, (int64_t[]){slice, top, left / item_size},
                (int64_t[]){slice + 1, bottom, last_mark(rows, size, blank) / item_size + 1});
}

/* The bounds of what is not blank, in voxels of the box. If all is, they are reversed. */
static Bounds find_body(const Box *box, const int64_t count[3], Blank blank) {
    Bounds body;
    for (int way = 0; way < DIRECTIONS; way++) {
        body.low[way] = 4 * MAX_SIDE;
        body.high[way] = -4 * MAX_SIDE;
    }
    for (int64_t slice = 0; slice < count[SLICE]; slice++)
        for (int64_t top = 0; top < count[ROW]; top += ROWS_AT_ONCE)
            if (blank.has_limit) /* Each call is compiled for its own kind of blank. */
                enclose_rows(&body, box, count, slice, top, (Blank){true, blank.limit});
            else
                enclose_rows(&body, box, count, slice, top, (Blank){0});
    return body;
}

static void trim(Bounds *bounds, const Footprint *footprint, const Box *box, Blank blank) {
    Bounds body = find_body(box, footprint->count, blank);
    const int64_t *first = footprint->first;
    int64_t starts[] = IN_EACH_DIRECTION(first[SLICE], first[ROW], first[COLUMN]);
    int64_t one = 1 << footprint->fraction_bits;
    for (int way = 0; way < DIRECTIONS; way++) {
        /* Interpolation carries a voxel's value half a voxel beyond its edges, on each axis. */
        int64_t reach = !blank.has_limit ? 0 : way < 3 ? one / 2 : one;
        bounds->low[way] = greatest(bounds->low[way], (starts[way] + body.low[way]) * one - reach);
        bounds->high[way] = least(bounds->high[way], (starts[way] + body.high[way]) * one + reach);
    }
}

Bounds find_bounds(const Footprint *footprint, const Box *box, const Converter *converter,
                   const int32_t stack_shape[3]) {
    int64_t one = 1 << footprint->fraction_bits;
    int64_t height = stack_shape[ROW] * one, width = stack_shape[COLUMN] * one;
    Bounds bounds = {{0, 0, 0, 0, -width},
                     {stack_shape[SLICE] * one, height, width, height + width, height}};
    Blank blank = {0};
    bool holds_vector = footprint->count[COLUMN] * type_size(box->type) >= sizeof(Words);
    if (holds_vector && find_blank(box, converter, &blank))
        trim(&bounds, footprint, box, blank);
    if (converter->output->flags & NEIGHBOURS) { /* The outermost slices repeat without end. */
        bounds.low[SLICE] = INT64_MIN;
        bounds.high[SLICE] = INT64_MAX;
    }
    return bounds;
}
