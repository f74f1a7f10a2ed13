/* Most of a label map is background, and much of a CT is air that lies below its window. Where
 * that is delivered just as padding is, the empty margins and corners of a box need no
 * sampling. */
#include "resample.h"

/* So many rows are searched together, for fewer branches. */
enum { ROWS_AT_ONCE = 8 };

/* Interpolation stays between its voxels, and converting keeps or reverses their order. So what
 * holds at both ends of a range of voxels holds for every value that is sampled from them. */
static bool find_limit(const Converter *converter, int16_t *limit) {
    if (!converts_to_padding(converter, &(float){INT16_MIN}))
        return false;
    *limit = INT16_MIN;
    for (int32_t step = 1 << 15; step; step /= 2)
        if (converts_to_padding(converter, &(float){*limit + step}))
            *limit = (int16_t)(*limit + step);
    return true;
}

/* Reversed bounds, which hold nothing. */
static Bounds no_bounds(void) {
    Bounds bounds;
    for (int direction = 0; direction < DIRECTIONS; direction++) {
        bounds.low[direction] = 4 * MAX_SIDE;
        bounds.high[direction] = -4 * MAX_SIDE;
    }
    return bounds;
}

void foreground_init(Box *box, const Output *output, const Converter *converter) {
    Foreground *foreground = &box->foreground;
    if (output->flags & AREA) /* It draws on more voxels than `trim` allows for. */
        return;
    if (!(output->flags & NEAREST) && box->type == I16 && find_limit(converter, &foreground->limit))
        foreground->background = LOW_BACKGROUND;
    else if (converts_to_padding(converter, &(uint64_t){0}))
        foreground->background = ZERO_BACKGROUND;
    foreground->bounds = no_bounds();
}

typedef int16_t Shorts OF_SIZE(16);
typedef uint64_t Halves OF_SIZE(16);
typedef const uint8_t *Rows[ROWS_AT_ONCE];

/* Bytes that are not 0 where some row's voxel is not background. */
INLINE Halves marks_at(const Rows rows, size_t at, Background background, int16_t limit) {
    Shorts marks = {0};
    for (int row = 0; row < ROWS_AT_ONCE; row++) {
        Shorts shorts = *(const Shorts *)(rows[row] + at);
        marks |= background == LOW_BACKGROUND ? shorts > limit : shorts;
    }
    return (Halves)marks;
}

/* The first marked byte, or `size`. The last vector may overlap the one before. */
INLINE size_t first_mark(const Rows rows, size_t size, Background background, int16_t limit) {
    for (size_t done = 0; done < size; done += sizeof(Shorts)) {
        size_t at = min64(done, size - sizeof(Shorts));
        Halves marks = marks_at(rows, at, background, limit);
        if (marks[0] | marks[1])
            return at + (marks[0] ? __builtin_ctzll(marks[0]) : 64 + __builtin_ctzll(marks[1])) / 8;
    }
    return size;
}

/* The last marked byte, where there is one. */
INLINE size_t last_mark(const Rows rows, size_t size, Background background, int16_t limit) {
    for (size_t end = size;; end = max64(end - sizeof(Shorts), sizeof(Shorts))) {
        Halves marks = marks_at(rows, end - sizeof(Shorts), background, limit);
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
    for (int direction = 0; direction < DIRECTIONS; direction++) {
        bounds->low[direction] = min64(bounds->low[direction], low[direction]);
        bounds->high[direction] = max64(bounds->high[direction], high[direction]);
    }
}

INLINE void enclose_rows(Box *box, int64_t position, Region region, RowView view,
                         Background background) {
    size_t item_size = type_size(box->type), size = region.columns * item_size;
    int16_t limit = box->foreground.limit;
    for (int64_t top = 0; top < region.rows; top += ROWS_AT_ONCE) {
        int64_t bottom = min64(top + ROWS_AT_ONCE, region.rows);
        Rows rows;
        for (int row = 0; row < ROWS_AT_ONCE; row++)
            rows[row] = view.data + min64(top + row, bottom - 1) * view.stride;
        size_t left = first_mark(rows, size, background, limit);
        if (left == size)
            continue;
        size_t right = last_mark(rows, size, background, limit);
        enclose(
            &box->foreground.bounds,
            (int64_t[]){position, region.row + top, region.column + left / item_size},
            (int64_t[]){position + 1, region.row + bottom, region.column + right / item_size + 1});
    }
}

void foreground_add(Box *box, int64_t position, Region region, RowView rows) {
    Background background = box->foreground.background;
    if (background == NO_BACKGROUND)
        return;
    if (region.columns * type_size(box->type) < sizeof(Shorts)) /* Too narrow to search. */
        enclose(
            &box->foreground.bounds, (int64_t[]){position, region.row, region.column},
            (int64_t[]){position + 1, region.row + region.rows, region.column + region.columns});
    else if (background == LOW_BACKGROUND) /* Each call is compiled for its own background. */
        enclose_rows(box, position, region, rows, LOW_BACKGROUND);
    else
        enclose_rows(box, position, region, rows, ZERO_BACKGROUND);
}

static void trim(Bounds *bounds, const Bounds *foreground, int64_t voxel, bool interpolates) {
    for (int direction = 0; direction < DIRECTIONS; direction++) {
        /* Interpolation carries a voxel's value half a voxel beyond its edges, on each axis. */
        int64_t reach = !interpolates ? 0 : direction < 3 ? voxel / 2 : voxel;
        int64_t *low = bounds->low + direction, *high = bounds->high + direction;
        *low = max64(*low, foreground->low[direction] * voxel - reach);
        *high = min64(*high, foreground->high[direction] * voxel + reach);
    }
}

Bounds find_bounds(const Footprint *footprint, const Box *box, const Output *output) {
    int64_t voxel = 1 << footprint->fraction_bits;
    Bounds bounds = no_bounds();
    enclose(&bounds, footprint->visible_first, footprint->visible_end);
    for (int direction = 0; direction < DIRECTIONS; direction++) {
        bounds.low[direction] *= voxel;
        bounds.high[direction] *= voxel;
    }
    if (box->foreground.background != NO_BACKGROUND)
        trim(&bounds, &box->foreground.bounds, voxel, !(output->flags & NEAREST));
    if (output->flags & NEIGHBOURS) { /* The outermost slices repeat without end. */
        bounds.low[SLICE] = INT64_MIN;
        bounds.high[SLICE] = INT64_MAX;
    }
    return bounds;
}
