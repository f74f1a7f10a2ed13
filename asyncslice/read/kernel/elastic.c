/* The spline is summed one axis at a time: for each plane, then each row, then each column. */
#include "resample.h"

float elastic_reach(const Plan *plan, const Output *output, Axis axis) {
    size_t count = output->points[SLICE] * output->points[ROW] * output->points[COLUMN];
    float reach = 0;
    for (size_t at = 0; at < count; at++)
        reach = fmaxf(reach, fabsf(plan->points[output->first_point + axis * count + at]));
    return reach;
}

static float spline(double distance) {
    double near = fmax(1 - distance, 0), far = fmax(2 - distance, 0);
    return (float)((far * far * far - 4 * (near * near * near)) / 6);
}

/* A row of `size` weights for each point. The outermost points lie one step beyond the edges. */
static void fill_weights(float *weights, int points, int64_t size) {
    for (int point = 0; point < points; point++)
        for (int64_t index = 0; index < size; index++) {
            double place = (index + 0.5) * (points - 3) / size + 1;
            weights[point * size + index] = points == 1 ? 1 : spline(fabs(place - point));
        }
}

size_t elastic_size(const Output *output) {
    size_t count = output->shape[COLUMN];
    for (Axis along = 0; along < 3; along++)
        count += (size_t)output->points[along] * output->shape[along];
    return count * sizeof(float);
}

void elastic_init(Elastic *elastic, const Plan *plan, const Output *output, float *memory) {
    elastic->output = output;
    elastic->points = plan->points + output->first_point;
    elastic->sums = memory;
    float *next = memory + output->shape[COLUMN];
    for (Axis along = 0; along < 3; along++) {
        fill_weights(elastic->weights[along] = next, output->points[along], output->shape[along]);
        next += (size_t)output->points[along] * output->shape[along];
    }
}

void elastic_plane(Elastic *elastic, int64_t plane) {
    const int32_t *points = elastic->output->points;
    const float *point = elastic->points;
    memset(elastic->plane, 0, sizeof elastic->plane);
    for (Axis axis = 0; axis < 3; axis++)
        for (int64_t z = 0; z < points[SLICE]; z++) {
            float weight = elastic->weights[SLICE][z * elastic->output->shape[SLICE] + plane];
            for (int y = 0; y < points[ROW]; y++)
                for (int x = 0; x < points[COLUMN]; x++)
                    elastic->plane[axis][y][x] += weight * *point++;
        }
}

VECTORISED(const float *, elastic_row, (Elastic * elastic, Axis axis, int64_t row),
           (elastic, axis, row)) {
    const Output *output = elastic->output;
    float line[MAX_ELASTIC_POINTS] = {0};
    for (int64_t y = 0; y < output->points[ROW]; y++) {
        float weight = elastic->weights[ROW][y * output->shape[ROW] + row];
        for (int x = 0; x < output->points[COLUMN]; x++)
            line[x] += weight * elastic->plane[axis][y][x];
    }
    int64_t width = output->shape[COLUMN];
    float *restrict sums = memset(elastic->sums, 0, width * sizeof(float));
    for (int x = 0; x < output->points[COLUMN]; x++) {
        const float *restrict weights = elastic->weights[COLUMN] + x * width, value = line[x];
        for (int64_t column = 0; column < width; column++)
            sums[column] += weights[column] * value;
    }
    return sums;
}
