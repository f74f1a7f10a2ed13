/* The read plan, as plan.py lays it out. That file says what each member means. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum { U8, I8, U16, I16, U32, I32, U64, I64, F16, F32, F64, TYPE_COUNT } Type;
typedef enum { VOXELS, RAW, BLOSC, DELTA, CODEC_COUNT } Codec;
typedef enum { SLICE, ROW, COLUMN } Axis;

enum {
    NEAREST = 1,
    NORMALIZE = 2,
    NEIGHBOURS = 4,
    MAP_CLASSES = 8,
    KEEP_ZEROS = 16,
    AREA = 32,
    BY_CLASS = 64,
    MAP_WINNER = 128,
    NEAREST_ALONG = 256, /* Shifted left by an axis. */
};

enum { MAX_SIDE = 1 << 22, MAX_ELASTIC_POINTS = 16, MAX_DISPLACEMENT = 1 << 18, MAX_SIGMA = 20 };

enum { SKIP = 0, STEP_VALUES = 6 };

typedef struct {
    double matrix[3][4];
    double slope, intercept, offset, range, low, high, pad;
    int64_t sample, start, plane_stride;
    int32_t stack, channel, target, type, flags;
    int32_t shape[3];
    int32_t first_class, class_count, first_step, step_count;
    int32_t first_point, points[3];
    int32_t box_start[3], box_shape[3];
} Output;

typedef struct {
    uint32_t kind, seed;
    float values[STEP_VALUES];
} Step;

typedef struct {
    int64_t stored, delivered;
} ClassEntry;

typedef struct {
    uint64_t offset, size, checksum;
} ChunkEntry;

typedef struct {
    int32_t codec, type, channels;
    int32_t shape[3];
    int32_t tile_height, tile_width;
} StackHeader;

/* A stack's chunks lie in the file `descriptor` or, if that is negative, in `data`. With the
 * codec VOXELS, `data` is an array with these `strides`. */
typedef struct {
    StackHeader header;
    const uint8_t *chunks; /* A ChunkEntry for each tile, which need not be aligned. */
    int descriptor;
    const uint8_t *data;
    size_t size;
    ptrdiff_t strides[4];
} Stack;

typedef struct {
    uint8_t *data;
    size_t size;
} Target;

/* Decodes a Blosc frame that the kernel does not know. */
typedef bool (*Decompress)(void *context, const uint8_t *frame, size_t size, uint8_t *out,
                           size_t out_size);

typedef struct {
    const Stack *stacks;
    const Output *outputs;
    const Step *steps;
    const ClassEntry *classes;
    const float *points;
    const Target *targets;
    size_t stack_count, output_count, step_count, class_count, point_count, target_count;
    volatile int64_t *progress;
    bool bypass_cache;
    Decompress decompress;
    void *context;
} Plan;

typedef enum {
    OK,
    BAD_PLAN,
    NO_MEMORY,
    READ_FAILED,
    WRONG_SIZE,
    WRONG_CHECKSUM,
    WRONG_CHUNK,
    MALFORMED,
} Status;

typedef struct {
    Status status;
    int error_number;
    int64_t output, position, bytes_read;
} Result;

/* Whether the kernel can stay within every buffer while it follows the plan. */
bool plan_is_valid(const Plan *plan);
/* The parts of that check which finding footprints, and counting a stack's tiles, rely on. */
bool footprints_are_valid(const Plan *plan);
bool stack_is_valid(const StackHeader *stack);

Result execute(const Plan *plan);
/* Sets a byte for each chunk that `execute` would read, in the target that has its stack's number.
 * Of a stack it needs only the header. */
Status mark_chunks(const Plan *plan);
