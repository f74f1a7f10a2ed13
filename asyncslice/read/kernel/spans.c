/* A straight row enters an output's bounds once and leaves them once. */
#include "resample.h"

/* In one direction, row 0 is within the bounds from about the column `enters` to `leaves`. Both
 * move by `drift` with each further row. */
typedef struct {
    double enters, leaves, drift;
} Passage;

static Passage plan_passage(double start, double per_row, double per_column, int64_t low,
                            int64_t high) {
    /* Far more than the terms' rounding, so that no column is lost. */
    const double margin = 1024, least_slope = 0x1p-30;
    double ends[] = {low - margin - start, high + margin - start};
    double slope = fabs(per_column) < least_slope ? least_slope : per_column;
    return (Passage){ends[slope < 0] / slope, ends[slope > 0] / slope, -per_row / slope};
}

static void plan_passages(Passage passages[DIRECTIONS], const Output *output, const Terms *terms,
                          int32_t plane, const Bounds *bounds) {
    const double (*matrix)[4] = output->matrix;
    double one = 1 << terms->fraction_bits, start[3];
    for (Axis axis = 0; axis < 3; axis++)
        start[axis] = (matrix[axis][SLICE] * plane + matrix[axis][3] + 0.5) * one;
    double starts[] = IN_EACH_DIRECTION(start[0], start[1], start[2]);
    double downs[] = IN_EACH_DIRECTION(matrix[0][ROW], matrix[1][ROW], matrix[2][ROW]);
    double slopes[] = IN_EACH_DIRECTION(matrix[0][COLUMN], matrix[1][COLUMN], matrix[2][COLUMN]);
    for (int way = 0; way < DIRECTIONS; way++)
        passages[way] = plan_passage(starts[way], downs[way] * one, slopes[way] * one,
                                     bounds->low[way], bounds->high[way]);
}

INLINE void estimate_spans_loop(Span *restrict spans, const Passage *restrict passages,
                                int32_t height, int32_t width) {
    for (int32_t row = 0; row < height; row++) {
        double enters = 0, leaves = width - 1;
        for (int way = 0; way < DIRECTIONS; way++) {
            double drift = passages[way].drift * row;
            double near = passages[way].enters + drift, far = passages[way].leaves + drift;
            enters = near > enters ? near : enters;
            leaves = far < leaves ? far : leaves;
        }
        bool misses = enters > leaves;
        spans[row].first = width - (int32_t)(misses ? width : width - enters);
        spans[row].end = (int32_t)(misses ? -1 : leaves) + 1;
    }
}
VECTORISED(estimate_spans, (Span * spans, const Passage *passages, int32_t height, int32_t width),
           (spans, passages, height, width));

/* A row on one axis. `start` and `range` count from the lower bound, below which a coordinate wraps
 * around, so that one comparison tests both bounds. */
typedef struct {
    const int64_t *terms;
    uint64_t start, range;
} Course;

INLINE bool is_outside(const Course courses[3], int32_t column) {
    for (Axis axis = 0; axis < 3; axis++)
        if (UNLIKELY(courses[axis].start + courses[axis].terms[column] > courses[axis].range))
            return true;
    return false;
}

static void make_exact(Span *restrict spans, int32_t height, Terms terms, Bounds bounds) {
    for (int32_t row = 0; row < height; row++) {
        Course courses[3];
        for (Axis axis = 0; axis < 3; axis++) {
            uint64_t low = bounds.low[axis];
            courses[axis] =
                (Course){terms.columns[axis], terms.plane[axis] - low + terms.rows[axis][row],
                         bounds.high[axis] - low};
        }
        Span *span = spans + row;
        while (span->first < span->end && is_outside(courses, span->first))
            span->first++;
        while (span->first < span->end && is_outside(courses, span->end - 1))
            span->end--;
    }
}

void find_spans(Span *restrict spans, const Output *output, const Terms *terms, int32_t plane,
                const Bounds *bounds) {
    Passage passages[DIRECTIONS];
    plan_passages(passages, output, terms, plane, bounds);
    estimate_spans(spans, passages, output->shape[ROW], output->shape[COLUMN]);
    make_exact(spans, output->shape[ROW], *terms, *bounds); /* As the stack's edges must be. */
}
