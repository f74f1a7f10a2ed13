/* The class with the least hash is an even draw among those present, and needs no histogram. */
#include "resample.h"

typedef struct {
    const Footprint *footprint;
    const Box *box;
    const Converter *converter;
    int64_t row, column, length, value;
} Runs;

static uint64_t scramble(uint64_t key) {
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9;
    key = (key ^ key >> 27) * 0x94D049BB133111EB;
    return key ^ key >> 31;
}

/* How many of `count` items are equal to the first. */
static int64_t run_length(const uint8_t *items, int64_t count, size_t size) {
    size_t at = 0, end = (count - 1) * size;
    while (at + 8 <= end && load_u64(items + at) == load_u64(items + at + size))
        at += 8;
    while (at < end && items[at] == items[at + size])
        at++;
    return at / size + 1;
}

/* Moves on to the next run of equal voxels within a row, if there is one. */
static bool next_run(Runs *runs) {
    const int64_t *count = runs->footprint->count;
    runs->column += runs->length;
    if (runs->column == count[COLUMN]) {
        runs->column = 0;
        if (++runs->row >= count[ROW])
            return false;
    }
    size_t size = type_size(runs->box->type);
    const uint8_t *at = runs->box->data + (runs->row * runs->box->row_stride + runs->column) * size;
    runs->length = run_length(at, count[COLUMN] - runs->column, size);
    convert(runs->converter, (uint8_t *)&runs->value, at, 1, false);
    return true;
}

void locate(const Output *output, const Footprint *footprint, const Box *box,
            const Converter *converter, int64_t found[3]) {
    const Runs start = {.footprint = footprint, .box = box, .converter = converter};
    int64_t chosen = 0, voxels = 0;
    found[0] = INT64_MAX;
    found[1] = found[2] = 0;
    for (Runs runs = start; next_run(&runs);) {
        int64_t priority = scramble(output->seed + runs.value) >> 2;
        if (runs.value && priority < found[0]) {
            found[0] = priority;
            chosen = runs.value;
            voxels = 0;
        }
        voxels += runs.value == chosen ? runs.length : 0;
    }
    int64_t left = (scramble(output->seed) >> 32) * voxels >> 32;
    for (Runs runs = start; chosen && next_run(&runs);) {
        if (runs.value != chosen)
            continue;
        if (left < runs.length) {
            found[1] = footprint->first[ROW] + runs.row;
            found[2] = footprint->first[COLUMN] + runs.column + left;
            return;
        }
        left -= runs.length;
    }
}
