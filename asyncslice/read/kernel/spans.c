/* A straight row enters an output's bounds once and leaves them once. */
#include "resample.h"

/* In one direction, row 0 is within the bounds from about the column `enters` to `leaves`. Both
 * move by `drift` with each further row. */
typedef struct {
    double enters, leaves, drift;
} ColumnRange;

static ColumnRange estimate_range(double start, double per_row, double per_column, int64_t low,
                                  int64_t high) {
    /* Far more than the terms' rounding, so that no column is lost. */
    const double margin = 1024, least_slope = 0x1p-30;
    double to_low = low - margin - start, to_high = high + margin - start;
    double slope = fabs(per_column) < least_slope ? least_slope : per_column;
    double enters = slope > 0 ? to_low : to_high, leaves = slope > 0 ? to_high : to_low;
    return (ColumnRange){enters / slope, leaves / slope, -per_row / slope};
}

static void estimate_ranges(ColumnRange ranges[DIRECTIONS], const Output *output,
                            const Terms *terms, int32_t plane, const Bounds *bounds) {
    const double (*matrix)[4] = output->matrix;
    double voxel = 1 << terms->fraction_bits, start[3];
    for (Axis axis = 0; axis < 3; axis++)
        start[axis] = (matrix[axis][SLICE] * plane + matrix[axis][3] + 0.5) * voxel;
    double starts[] = IN_EACH_DIRECTION(start[0], start[1], start[2]);
    double downs[] = IN_EACH_DIRECTION(matrix[0][ROW], matrix[1][ROW], matrix[2][ROW]);
    double slopes[] = IN_EACH_DIRECTION(matrix[0][COLUMN], matrix[1][COLUMN], matrix[2][COLUMN]);
    for (int direction = 0; direction < DIRECTIONS; direction++)
        ranges[direction] =
            estimate_range(starts[direction], downs[direction] * voxel, slopes[direction] * voxel,
                           bounds->low[direction], bounds->high[direction]);
}

static VECTORISED(void, estimate_spans,
                  (Span *restrict spans, const ColumnRange *restrict ranges, Span rows,
                   int32_t width),
                  (spans, ranges, rows, width)) {
    for (int32_t row = rows.first; row < rows.end; row++) {
        double enters = 0, leaves = width - 1;
        for (int direction = 0; direction < DIRECTIONS; direction++) {
            double drift = ranges[direction].drift * row;
            double near = ranges[direction].enters + drift, far = ranges[direction].leaves + drift;
            enters = near > enters ? near : enters;
            leaves = far < leaves ? far : leaves;
        }
        bool misses = enters > leaves;
        spans[row].first = width - (int32_t)(misses ? width : width - enters);
        spans[row].end = (int32_t)(misses ? -1 : leaves) + 1;
    }
}

/* A row on one axis. `start` and `range` count from the lower bound, below which a coordinate wraps
 * around, so that one comparison tests both bounds. */
typedef struct {
    const int64_t *terms;
    uint64_t start, range;
} AxisBounds;

INLINE bool is_outside(const AxisBounds axes[3], int32_t column) {
    for (Axis axis = 0; axis < 3; axis++)
        if (UNLIKELY(axes[axis].start + axes[axis].terms[column] > axes[axis].range))
            return true;
    return false;
}

static void make_exact(Span *restrict spans, Span rows, Terms terms, Bounds bounds) {
    for (int32_t row = rows.first; row < rows.end; row++) {
        AxisBounds axes[3];
        for (Axis axis = 0; axis < 3; axis++) {
            uint64_t low = bounds.low[axis];
            axes[axis] =
                (AxisBounds){terms.columns[axis], terms.plane[axis] - low + terms.rows[axis][row],
                             bounds.high[axis] - low};
        }
        Span *span = spans + row;
        while (span->first < span->end && is_outside(axes, span->first))
            span->first++;
        while (span->first < span->end && is_outside(axes, span->end - 1))
            span->end--;
    }
}

void find_spans(Span *restrict spans, const Output *output, const Terms *terms, int32_t plane,
                Span rows, const Bounds *bounds) {
    ColumnRange ranges[DIRECTIONS];
    estimate_ranges(ranges, output, terms, plane, bounds);
    estimate_spans(spans, ranges, rows, output->shape[COLUMN]);
    make_exact(spans, rows, *terms, *bounds); /* As the stack's edges must be. */
}
