/* Most of a label map is background, and the part of it that holds nothing else needs no sampling.
 */
#include "resample.h"

/* Merges a row into `seen`, and says whether any of its bytes is set. */
INLINE void merge_row_loop(uint8_t *restrict seen, const uint8_t *restrict row, size_t size,
                           bool *is_set) {
    uint8_t any = 0;
    for (size_t at = 0; at < size; at++) {
        seen[at] |= row[at];
        any |= row[at];
    }
    *is_set = any;
}
VECTORISED(merge_row, (uint8_t *seen, const uint8_t *row, size_t size, bool *is_set),
           (seen, row, size, is_set))

static void include(int64_t first[3], int64_t end[3], Axis axis, int64_t index) {
    first[axis] = least(first[axis], index);
    end[axis] = greatest(end[axis], index + 1);
}

void trim_zeros(const Box *box, int64_t first[3], int64_t end[3]) {
    int64_t count[] = {end[SLICE], end[ROW], end[COLUMN]}, item_size = type_size(box->type);
    int64_t size = count[COLUMN] * item_size;
    uint8_t *seen = scratch_take(size);
    if (!seen)
        return;
    memset(seen, 0, size);
    memcpy(first, count, sizeof count);
    memset(end, 0, sizeof count);
    for (int64_t slice = 0; slice < count[SLICE]; slice++)
        for (int64_t row = 0; row < count[ROW]; row++) {
            bool is_set;
            int64_t place = slice * box->slice_stride + row * box->row_stride;
            merge_row(seen, box->data + place * item_size, size, &is_set);
            if (is_set) {
                include(first, end, SLICE, slice);
                include(first, end, ROW, row);
            }
        }
    for (int64_t at = 0; at < size; at++)
        if (seen[at])
            include(first, end, COLUMN, at / item_size);
    scratch_give(seen);
}
