/* A libFuzzer target for the kernel; `make fuzz` runs it. An input is a read plan, with its tables
 * as plan.h lays them out, and the bytes of its stacks. It must give the same outputs:
 *
 * - in vector code, from files that hold only the tiles that `mark_chunks` names;
 * - in portable code, from tiles in memory;
 * - one output at a time, from arrays;
 * - with an allocation that fails, unless it then says so.
 *
 * With -DREPLAY this is a program that names its vector instructions, and prints the status and a
 * digest of the outputs for each file named, by which two processors can be compared. */
#include <assert.h>
#include <errno.h>
#include <limits.h>
#include <malloc.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "codecs.h"
#include "intensity.h"
#include "values.h"

/* Limits that keep a run short. */
enum { MAX_STACKS = 3, MAX_OUTPUTS = 16, MAX_STEPS = 16, MAX_TILES = 256 };
enum { MAX_STACK_BYTES = 1 << 19, MAX_TARGET_ITEMS = 1 << 15, MAX_AVERAGED = 1 << 20 };

/* An input is this, the four tables, and then each Recipe with its bytes. tools/fuzz_seeds.py
 * writes the same layout. */
typedef struct {
    uint8_t stacks, outputs, steps, classes;
    uint16_t points;
    uint8_t bypass_cache, failing_allocation;
} Preamble;

enum { IS_FRAME = 1, MIRRORED = 2, TRANSPOSED = 4, UNREADABLE = 8 };

/* Its bytes are repeated to fill an array, which is cut into tiles and encoded. With IS_FRAME they
 * are instead the frame of every tile, and are given a right checksum. */
typedef struct {
    StackHeader header;
    uint32_t size;
    uint16_t flags;
    uint8_t damaged_tile, flipped_bit; /* In the tile's ChunkEntry, counting from 1. */
} Recipe;

typedef struct {
    Recipe recipe;
    uint8_t *bytes, *voxels;
    Stack array;
} Source;

typedef struct {
    Plan plan;
    Source sources[MAX_STACKS];
    Target targets[MAX_OUTPUTS];
    int failing_allocation;
} Input;

typedef struct {
    Status status;
    uint32_t frames, outputs; /* Digests. */
} Outcome;

/* Memory. */

/* Fresh memory holds another byte in each run, so that a result that depends on it differs. */
static uint8_t filler;
static int allocations_until_failure;

/* The kernel takes all its memory from this function. */
int posix_memalign(void **memory, size_t alignment, size_t size) {
    if (allocations_until_failure && !--allocations_until_failure)
        return ENOMEM;
    *memory = memset(memalign(alignment, size), filler, size);
    return 0;
}

/* Of just this size, so that the sanitizer sees a step beyond it. */
static void *allocate(size_t size) {
    void *memory;
    if (posix_memalign(&memory, CACHE_LINE, size))
        abort();
    return memory;
}

static void repeat_bytes(uint8_t *out, size_t count, const uint8_t *bytes, size_t size) {
    for (size_t done = 0; size && done < count; done += size)
        memcpy(out + done, bytes, min64(size, count - done));
}

/* Reading an input. */

typedef struct {
    const uint8_t *data;
    size_t size;
} Reader;

/* Zeros follow the input's end. */
static void *take(Reader *reader, void *out, size_t size) {
    size_t count = min64(size, reader->size);
    memcpy(memset(out, 0, size), reader->data, count);
    reader->data += count;
    reader->size -= count;
    return out;
}

static void *take_table(Reader *reader, size_t size) { return take(reader, allocate(size), size); }

static size_t tile_count(const StackHeader *stack) {
    return stack->shape[SLICE] * tiles_per_slice(stack);
}

static size_t tile_size(const StackHeader *stack) {
    return type_size(stack->type) * stack->channels * stack->tile_height * stack->tile_width;
}

static void make_array(Source *source) {
    StackHeader header = source->recipe.header;
    ptrdiff_t item = type_size(header.type), height = header.shape[ROW],
              width = header.shape[COLUMN], slice = item * height * width;
    size_t size = slice * header.shape[SLICE] * header.channels;
    source->voxels = calloc(size, 1);
    repeat_bytes(source->voxels, size, source->bytes, source->recipe.size);
    header.codec = VOXELS;
    header.tile_height = height;
    header.tile_width = width;
    Stack *array = &source->array;
    *array = (Stack){.header = header,
                     .descriptor = -1,
                     .data = source->voxels,
                     .strides = {slice * header.shape[SLICE], slice, item * width, item}};
    if (source->recipe.flags & TRANSPOSED) {
        array->strides[2] = item;
        array->strides[3] = item * height;
    }
    if (source->recipe.flags & MIRRORED) {
        array->data += (width - 1) * array->strides[3];
        array->strides[3] *= -1;
    }
}

static bool take_source(Reader *reader, Source *source) {
    Recipe *recipe = take(reader, &source->recipe, sizeof *recipe);
    const StackHeader *header = &recipe->header;
    if (!stack_is_valid(header) || tile_count(header) > MAX_TILES ||
        tile_size(header) > MAX_STACK_BYTES / tile_count(header))
        return false;
    if (header->codec == DELTA && type_size(header->type) > 2) /* It has no encoder. */
        recipe->flags |= IS_FRAME;
    recipe->size = min64(recipe->size, reader->size);
    source->bytes = take_table(reader, recipe->size);
    make_array(source);
    return true;
}

/* A small kind, other than SKIP, picks one of the registered steps. */
static void choose_kind(Step *step) {
    if (step->kind == SKIP || step->kind > UINT8_MAX)
        return;
    const StepEntry *entry = registered_steps;
    while (--step->kind)
        entry = entry->next ? entry->next : registered_steps;
    step->kind = step_kind(entry);
}

/* Outputs and their planes must not overlap, or the order of writing would matter. One that exceeds
 * the limit gets too small a target, which the kernel must notice. */
static Target make_target(Output *output, int32_t number) {
    if ((uint32_t)output->target < MAX_OUTPUTS)
        output->target = number;
    int64_t plane = (int64_t)output->shape[ROW] * output->shape[COLUMN];
    output->plane_stride = max64(output->plane_stride, plane);
    double items = output->start + (output->shape[SLICE] - 1.0) * output->plane_stride + plane;
    size_t size = fmin(fmax(items, 0), MAX_TARGET_ITEMS);
    size *= type_size((uint32_t)output->type % TYPE_COUNT);
    return (Target){allocate(size), size};
}

/* About how many voxels a valid output adds up. */
static double averaged_voxels(const Output *output, const StackHeader *stack) {
    double count = output->flags & AREA ? 1 : 0;
    for (Axis axis = 0; axis < 3; axis++) {
        const double *row = output->matrix[axis];
        double step = 1 + fabs(row[0]) + fabs(row[1]) + fabs(row[2]);
        count *= output->shape[axis] * fmin(step, stack->shape[axis]);
    }
    return count;
}

/* Stands in for Blosc's other compressors, and fails on every other size. */
static bool decompress(void *context, const uint8_t *frame, size_t size, uint8_t *out,
                       size_t out_size) {
    (void)context;
    repeat_bytes(out, out_size, frame, size);
    return size % 2;
}

/* False if the input is beyond the limits. It must be freed even then. */
static bool take_input(Reader *reader, Input *input) {
    static int64_t progress;
    Preamble counts;
    take(reader, &counts, sizeof counts);
    if (counts.stacks > MAX_STACKS || counts.outputs > MAX_OUTPUTS || counts.steps > MAX_STEPS)
        return false;
    Output *outputs = take_table(reader, counts.outputs * sizeof(Output));
    Step *steps = take_table(reader, counts.steps * sizeof(Step));
    ClassEntry *classes = take_table(reader, counts.classes * sizeof(ClassEntry));
    float *points = take_table(reader, counts.points * sizeof(float));
    input->failing_allocation = counts.failing_allocation;
    input->plan = (Plan){
        .outputs = outputs,
        .steps = steps,
        .classes = classes,
        .points = points,
        .targets = input->targets,
        .stack_count = counts.stacks,
        .output_count = counts.outputs,
        .step_count = counts.steps,
        .class_count = counts.classes,
        .point_count = counts.points,
        .target_count = counts.outputs,
        .progress = &progress,
        .bypass_cache = counts.bypass_cache & 1,
        .decompress = decompress,
    };
    for (size_t at = 0; at < counts.steps; at++)
        choose_kind(steps + at);
    for (size_t at = 0; at < counts.stacks; at++)
        if (!take_source(reader, input->sources + at))
            return false;
    for (size_t at = 0; at < counts.outputs; at++) {
        Output *output = outputs + at;
        input->targets[at] = make_target(output, at);
        if ((uint32_t)output->stack < counts.stacks &&
            averaged_voxels(output, &input->sources[output->stack].recipe.header) > MAX_AVERAGED)
            return false;
    }
    return true;
}

static void free_input(Input *input) {
    free((void *)input->plan.outputs);
    free((void *)input->plan.steps);
    free((void *)input->plan.classes);
    free((void *)input->plan.points);
    for (size_t at = 0; at < MAX_STACKS; at++) {
        free(input->sources[at].bytes);
        free(input->sources[at].voxels);
    }
    for (size_t at = 0; at < MAX_OUTPUTS; at++)
        free(input->targets[at].data);
}

/* Storing a stack. */

/* Gives the tile's voxels, with zeros beyond the slice's edges. */
static uint8_t *cut_tile(const Source *source, int64_t tile) {
    const StackHeader *stack = &source->recipe.header;
    const ptrdiff_t *strides = source->array.strides;
    int64_t height = stack->tile_height, width = stack->tile_width, item = type_size(stack->type);
    int64_t top = tile / tile_columns(stack) % tile_rows(stack) * height;
    int64_t left = tile % tile_columns(stack) * width;
    const uint8_t *slice = source->array.data + tile / tiles_per_slice(stack) * strides[1];
    uint8_t *voxels = calloc(tile_size(stack), 1);
    for (int64_t channel = 0; channel < stack->channels; channel++)
        for (int64_t row = 0; row < min64(height, stack->shape[ROW] - top); row++) {
            const uint8_t *in = slice + channel * strides[0] + (top + row) * strides[2];
            uint8_t *out = voxels + (channel * height + row) * width * item;
            int64_t columns = min64(width, stack->shape[COLUMN] - left);
            int64_t at_once = strides[3] == item ? columns : 1;
            for (int64_t column = 0; column < columns; column += at_once)
                memcpy(out + column * item, in + (left + column) * strides[3], at_once * item);
        }
    return voxels;
}

static uint8_t *make_frame(const Source *source, int64_t tile, size_t *size) {
    const StackHeader *stack = &source->recipe.header;
    if (source->recipe.flags & IS_FRAME) {
        *size = source->recipe.size;
        return memcpy(allocate(*size), source->bytes, *size);
    }
    uint8_t *voxels = cut_tile(source, tile);
    *size = tile_size(stack);
    if (stack->codec == RAW)
        return voxels;
    Pixels pixels = {voxels, type_size(stack->type), stack->tile_width,
                     stack->channels * stack->tile_height};
    bool is_delta = stack->codec == DELTA;
    uint8_t *frame = allocate((is_delta ? delta_bound : blosc_bound)(pixels) + SLACK);
    Status status = (is_delta ? delta_encode : blosc_encode)(pixels, frame, size);
    assert(status == OK);
    free(voxels);
    return frame;
}

/* Gives the source as tiles in memory, and adds their frames to the digest. */
static Stack store(const Source *source, uint32_t *digest) {
    const Recipe *recipe = &source->recipe;
    if (recipe->header.codec == VOXELS)
        return source->array;
    size_t count = tile_count(&recipe->header), end = 0, size;
    ChunkEntry *entries = allocate(count * sizeof *entries);
    uint8_t *data = malloc(count * (max64(recipe->size, 2 * tile_size(&recipe->header)) + 64));
    for (size_t tile = 0; tile < count; end += entries[tile++].size) {
        uint8_t *frame = make_frame(source, tile, &size);
        uint32_t checksum = crc32c(frame, size);
        memcpy(data + end, frame, size);
        memcpy(data + end + size, &checksum, sizeof checksum);
        entries[tile] = (ChunkEntry){end, size + sizeof checksum, checksum};
        *digest = *digest * 31 + checksum;
        free(frame);
    }
    size_t bit = recipe->flipped_bit - 1;
    if (bit < 8 * sizeof *entries)
        ((uint8_t *)(entries + recipe->damaged_tile % count))[bit / 8] ^= 1 << bit % 8;
    return (Stack){.header = recipe->header,
                   .chunks = (uint8_t *)entries,
                   .descriptor = recipe->flags & UNREADABLE ? INT_MAX : -1,
                   .data = realloc(data, end),
                   .size = end};
}

static void free_stacks(const Plan *plan) {
    for (const Stack *stack = plan->stacks; stack < plan->stacks + plan->stack_count; stack++)
        if (stack->header.codec != VOXELS) {
            free((void *)stack->chunks);
            free((void *)stack->data);
        }
}

/* Leaves the stack with a file, and with only its marked tiles. */
static void move_to_file(Stack *stack, size_t number, const uint8_t *marks) {
    static FILE *files[MAX_STACKS];
    if (stack->header.codec == VOXELS || stack->descriptor >= 0)
        return;
    if (!files[number] && !(files[number] = tmpfile()))
        abort();
    stack->descriptor = fileno(files[number]);
    if (pwrite(stack->descriptor, stack->data, stack->size, 0) != (ssize_t)stack->size ||
        ftruncate(stack->descriptor, stack->size))
        abort();
    for (size_t tile = 0; tile < tile_count(&stack->header); tile++)
        if (!marks[tile])
            ((ChunkEntry *)stack->chunks)[tile] = (ChunkEntry){0};
}

static void move_to_files(Plan plan, Stack *stacks) {
    Target marks[MAX_STACKS];
    for (size_t at = 0; at < plan.stack_count; at++) {
        size_t count = tile_count(&stacks[at].header);
        marks[at] = (Target){calloc(count, 1), count};
    }
    plan.targets = marks;
    plan.target_count = plan.stack_count;
    mark_chunks(&plan);
    for (size_t at = 0; at < plan.stack_count; at++) {
        move_to_file(stacks + at, at, marks[at].data);
        free(marks[at].data);
    }
}

/* Running a plan. */

/* Processors differ in the sign and payload of the NaN that they make. */
static uint32_t digest_values(uint8_t *values, Type type, size_t count) {
    size_t size = type_size(type);
    uint64_t infinity = type == F16 ? 0x7C00 : type == F32 ? 0x7F800000 : 0x7FFull << 52;
    uint64_t magnitude = UINT64_MAX >> (65 - 8 * size);
    for (uint8_t *value = values; !is_integer(type) && value < values + count * size;
         value += size) {
        uint64_t bits = size == 2 ? load_u16(value) : size == 4 ? load_u32(value) : load_u64(value);
        if ((bits & magnitude) > infinity)
            memset(value, 255, size);
    }
    return crc32c(values, count * size);
}

/* Also checks that nothing was written before or between the planes. */
static uint32_t digest_output(const Output *output, const Target *target) {
    size_t size = type_size(output->type), count = output->shape[ROW] * output->shape[COLUMN];
    uint32_t digest = 0;
    for (int64_t plane = 0; plane < output->shape[SLICE]; plane++) {
        uint8_t *values = target->data + (output->start + plane * output->plane_stride) * size;
        digest = digest * 31 + digest_values(values, output->type, count);
        memset(values, filler, count * size);
    }
    assert(!memcmp(target->data, target->data + 1, target->size - 1));
    return digest;
}

/* Adds the plan's outputs to the outcome. */
static void run(const Plan *plan, Outcome *outcome) {
    const Output *end = plan->outputs + plan->output_count;
    filler += 85;
    for (size_t at = 0; at < plan->target_count; at++)
        memset(plan->targets[at].data, filler, plan->targets[at].size);
    outcome->status = execute(plan).status;
    for (const Output *output = plan->outputs; outcome->status == OK && output < end; output++)
        outcome->outputs =
            outcome->outputs * 31 + digest_output(output, plan->targets + output->target);
}

/* Whether nothing is wrong with the source's tiles, so that its array holds the same voxels. */
static bool is_sound(const Source *source) {
    return !(source->recipe.flags & (IS_FRAME | UNREADABLE)) && !source->recipe.flipped_bit;
}

static void check_outputs_alone(const Input *input, Plan plan, Outcome expected) {
    Stack stacks[MAX_STACKS];
    for (size_t at = 0; at < plan.stack_count; at++)
        stacks[at] = is_sound(input->sources + at) ? input->sources[at].array : plan.stacks[at];
    plan.stacks = stacks;
    plan.bypass_cache = !plan.bypass_cache;
    Outcome alone = {0};
    for (plan.output_count = 1; plan.outputs < input->plan.outputs + input->plan.output_count;
         plan.outputs++) {
        run(&plan, &alone);
        assert(alone.status == OK);
    }
    assert(alone.outputs == expected.outputs);
}

static void check_failing_allocation(const Input *input, const Plan *plan, Outcome expected) {
    Outcome starved = {0};
    allocations_until_failure = input->failing_allocation;
    run(plan, &starved);
    allocations_until_failure = 0;
    assert(starved.status == NO_MEMORY ||
           (starved.status == expected.status && starved.outputs == expected.outputs));
}

static Outcome run_tiled(const Input *input, bool vector) {
    select_instructions(vector);
    Outcome outcome = {0};
    Stack stacks[MAX_STACKS];
    Plan plan = input->plan;
    plan.stacks = stacks;
    bool sound = true;
    for (size_t at = 0; at < plan.stack_count; at++) {
        stacks[at] = store(input->sources + at, &outcome.frames);
        sound &= is_sound(input->sources + at);
    }
    if (vector)
        move_to_files(plan, stacks);
    run(&plan, &outcome);
    assert(!sound || outcome.status == OK || outcome.status == BAD_PLAN);
    if (vector && outcome.status == OK)
        check_outputs_alone(input, plan, outcome);
    if (vector && input->failing_allocation)
        check_failing_allocation(input, &plan, outcome);
    free_stacks(&plan);
    return outcome;
}

static Outcome check_input(const uint8_t *data, size_t size) {
    select_instructions(true);
    Input input = {0};
    Outcome vector = {.status = BAD_PLAN};
    if (take_input(&(Reader){data, size}, &input)) {
        vector = run_tiled(&input, true);
        Outcome portable = run_tiled(&input, false);
        assert(vector.status == portable.status);
        assert(vector.frames == portable.frames);
        assert(vector.outputs == portable.outputs);
    }
    free_input(&input);
    return vector;
}

#ifdef REPLAY
int main(int count, char **names) {
    static uint8_t data[1 << 20];
    puts(select_instructions(true));
    for (int at = 1; at < count; at++) {
        FILE *file = fopen(names[at], "rb");
        if (!file) {
            perror(names[at]);
            return 1;
        }
        printf("%s: ", names[at]);
        fflush(stdout); /* So that a failed check follows its input's name. */
        Outcome outcome = check_input(data, fread(data, 1, sizeof data, file));
        printf("status %d, frames %08x, outputs %08x\n", outcome.status, outcome.frames,
               outcome.outputs);
        fclose(file);
    }
    return 0;
}
#else
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    check_input(data, size);
    return 0;
}

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);

/* Most of an input is voxels, and a byte more or less would garble its tables. So mostly one word
 * of the tables or the first Recipe is changed, at times to a number that arithmetic trips over. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    static const double NUMBERS[] = {0,      -0.0,  1,        -1,        0.5,    -2.5,     1e-9,
                                     1e-320, 65520, MAX_SIDE, INT32_MAX, 0x1p63, INFINITY, NAN};
    Preamble counts;
    take(&(Reader){data, size}, &counts, sizeof counts);
    size_t tables = sizeof counts + counts.outputs * sizeof(Output) + counts.steps * sizeof(Step) +
                    counts.classes * sizeof(ClassEntry) + counts.points * sizeof(float);
    if (size < tables + sizeof(Recipe) || rand_r(&seed) % 4 == 0)
        return LLVMFuzzerMutate(data, size, max_size);
    size_t at =
        rand_r(&seed) % 4 ? rand_r(&seed) % tables : tables + rand_r(&seed) % sizeof(Recipe);
    double number = NUMBERS[rand_r(&seed) % (sizeof NUMBERS / sizeof *NUMBERS)];
    if (at >= tables || rand_r(&seed) % 2)
        LLVMFuzzerMutate(data + at - at % 4, 4, 4);
    else if (rand_r(&seed) % 2)
        memcpy(data + at - at % 4, &(float){number}, sizeof(float));
    else
        memcpy(data + at - at % 8, &number, sizeof number);
    return size;
}
#endif
