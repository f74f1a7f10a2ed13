/* Values pass through the stages a block at a time, and so never leave the first-level cache. */
#include "values.h"

enum { BLOCK = 512 };

typedef union {
    _Alignas(64) uint8_t bytes[8 * BLOCK];
    int64_t integers[BLOCK];
    float floats[BLOCK];
    double doubles[BLOCK];
} Block;

/* The values of a stage: `count` of `type` at `data`. */
typedef struct {
    const void *data;
    Type type;
    size_t count;
} Values;

static int64_t map_class(const Converter *converter, int64_t value) {
    int32_t low = 0, high = converter->output->class_count;
    while (low < high) {
        int32_t middle = low + (high - low) / 2;
        if (converter->classes[middle].stored == value)
            return converter->classes[middle].delivered;
        if (converter->classes[middle].stored < value)
            low = middle + 1;
        else
            high = middle;
    }
    return 0;
}

static void make_byte_table(Converter *converter) {
    converter->byte_table_rows = 1;
    converter->has_byte_table = true;
    for (int32_t at = 0; at < converter->output->class_count; at++) {
        ClassEntry entry = converter->classes[at];
        if (entry.stored < 0 || entry.stored > 255)
            continue;
        converter->has_byte_table &= entry.delivered >= 0 && entry.delivered <= 255;
        converter->byte_table[entry.stored] = (uint8_t)entry.delivered;
        converter->byte_table_rows = max64(converter->byte_table_rows, entry.stored / 16 + 1);
    }
}

void converter_init(Converter *converter, const Plan *plan, const Output *output, Type from,
                    Type to, bool bypass_cache) {
    bool scaled = output->slope != 1 || output->intercept != 0;
    /* Adding two float32 numbers in float64, and then rounding, gives their float32 sum. */
    bool ends_in_float32 = to == F32 || (to == F16 && output->flags & NORMALIZE);
    bool shifts = output->slope == 1 && fits_float32(from) && ends_in_float32 &&
                  (float)output->intercept == output->intercept;
    *converter = (Converter){
        .output = output,
        .classes = plan->classes + output->first_class,
        .from = from,
        .to = to,
        .unchanged = !scaled && !(output->flags & (NORMALIZE | MAP_CLASSES)),
        .scales_in_float64 = scaled && !shifts,
        .bypass_cache = bypass_cache,
        /* Adding -0 changes no number, whereas adding 0 would change -0. */
        .shift = scaled && shifts ? (float)output->intercept : -0.0f,
    };
    cast(&converter->padding, to, &output->pad, F64, 1);
    if (output->flags & MAP_CLASSES && from == U8)
        make_byte_table(converter);
}

void converter_for_cast(Converter *converter, Type from, Type to, bool bypass_cache) {
    static const Output unchanged = {.slope = 1};
    *converter = (Converter){.output = &unchanged,
                             .from = from,
                             .to = to,
                             .unchanged = true,
                             .bypass_cache = bypass_cache};
}

/* Most of a label map is background. */
static void map_bytes_portable(const Converter *converter, uint8_t *out, const uint8_t *in,
                               size_t count) {
    const uint8_t *table = converter->byte_table;
    for (size_t done = 0; done < count; done += 16)
        if (done + 16 <= count && !(load_u64(in + done) | load_u64(in + done + 8)))
            memset(out + done, table[0], 16);
        else
            for (size_t at = done, end = min64(done + 16, count); at < end; at++)
                out[at] = table[in[at]];
}

#ifdef VECTOR_NAME
/* Where all labels are below 16, as in the background, the table's first row is enough. */
VECTOR static void map_bytes_vector(const Converter *converter, uint8_t *out, const uint8_t *in,
                                    size_t count) {
    enum { STEP = 64, VECTORS = STEP / VECTOR_SIZE };
    const uint8_t *table = converter->byte_table, *end = table + 16 * converter->byte_table_rows;
    if (count < STEP)
        return map_bytes_portable(converter, out, in, count);
    for (size_t done = 0; done < count; done += STEP) {
        size_t at = min64(done, count - STEP); /* The last may overlap the one before. */
        Bytes labels[VECTORS], mapped[VECTORS], bits = {0};
        for (int vector = 0; vector < VECTORS; vector++) {
            bits |= labels[vector] = ((const Bytes *)(in + at))[vector];
            mapped[vector] = look_up(table, labels[vector]);
        }
        if (any_has_bits(bits, 0xF0))
            for (const uint8_t *row = table + 16; row < end; row += 16)
                for (int vector = 0; vector < VECTORS; vector++)
                    mapped[vector] |= look_up(row, labels[vector] -= 16);
        for (int vector = 0; vector < VECTORS; vector++)
            ((Bytes *)(out + at))[vector] = mapped[vector];
    }
}
#endif

static Values map_classes(const Converter *converter, Values values, Block *buffer) {
    if (converter->has_byte_table) {
        CHOOSE(map_bytes, converter, buffer->bytes, values.data, values.count);
        return (Values){buffer, U8, values.count};
    }
    cast(buffer, I64, values.data, values.type, values.count);
    int64_t stored = 0, mapped = map_class(converter, stored);
    for (size_t at = 0; at < values.count; at++) {
        if (buffer->integers[at] != stored)
            mapped = map_class(converter, stored = buffer->integers[at]);
        buffer->integers[at] = mapped;
    }
    return (Values){buffer, I64, values.count};
}

/* NaN fails both comparisons, and so stays NaN. */
#define NORMALIZE_EACH(T, load, keeps_zeros)                                                       \
    T offset = (T)output->offset, range = (T)output->range;                                        \
    T low = (T)output->low, high = (T)output->high, stand_in = converter->zero_stand_in;           \
    for (size_t at = 0; at < count; at++) {                                                        \
        T given = (load), value = (given - offset) / range;                                        \
        value = value < low ? low : value;                                                         \
        value = value > high ? high : value;                                                       \
        T nonzero = value == 0 ? stand_in : value;                                                 \
        out[at] = !(keeps_zeros) ? value : given == 0 ? 0 : nonzero;                               \
    }

/* The two types that nearly all images have at this stage are widened in the same pass. */
INLINE void finish_float32(float *restrict out, Values in, const Converter *converter) {
    const uint8_t *restrict bytes = in.data;
    size_t count = in.count;
    float shift = converter->shift;
    const Output *output = converter->output;
    if (!(output->flags & NORMALIZE)) {
        cast(out, F32, bytes, in.type, count);
        for (size_t at = 0; at < count; at++)
            out[at] += shift;
    } else if (output->flags & KEEP_ZEROS) {
        cast(out, F32, bytes, in.type, count);
        NORMALIZE_EACH(float, out[at] + shift, true);
    } else if (in.type == I16) {
        NORMALIZE_EACH(float, (int16_t)load_u16(bytes + 2 * at) + shift, false);
    } else if (in.type == F32) {
        NORMALIZE_EACH(float, load_f32(bytes + 4 * at) + shift, false);
    } else {
        cast(out, F32, bytes, in.type, count);
        NORMALIZE_EACH(float, out[at] + shift, false);
    }
}

/* The values end in `out` or, if they are float32, in `floats`. */
static VECTORISED(Values, scale_and_normalize,
                  (const Converter *converter, Values values, double *restrict out, float *floats),
                  (converter, values, out, floats)) {
    const Output *output = converter->output;
    size_t count = values.count;
    bool normalizes = output->flags & NORMALIZE, keeps_zeros = output->flags & KEEP_ZEROS;
    bool in_float64 = normalizes ? converter->to == F64 : converter->scales_in_float64;
    if (converter->scales_in_float64 || in_float64) {
        cast(out, F64, values.data, values.type, count);
        values = (Values){out, F64, count};
    }
    if (converter->scales_in_float64)
        for (size_t at = 0; at < count; at++)
            out[at] = out[at] * output->slope + output->intercept;
    if (in_float64 && normalizes) {
        NORMALIZE_EACH(double, out[at], keeps_zeros);
    }
    if (in_float64)
        return values;
    finish_float32(floats, values, converter);
    return (Values){floats, F32, count};
}

void convert_in_cache(const Converter *converter, uint8_t *out, const uint8_t *in, size_t count) {
    if (converter->unchanged)
        return cast(out, converter->to, in, converter->from, count);
    size_t in_size = type_size(converter->from), out_size = type_size(converter->to);
    if (converter->has_byte_table && out_size == 1)
        return CHOOSE(map_bytes, converter, out, in, count);
    Block buffers[2];
    for (size_t done = 0; done < count; done += BLOCK, out += BLOCK * out_size) {
        Values values = {in + done * in_size, converter->from, min64(BLOCK, count - done)};
        if (converter->output->flags & MAP_CLASSES)
            values = map_classes(converter, values, buffers);
        else
            values = scale_and_normalize(converter, values, buffers[0].doubles,
                                         converter->to == F32 ? (float *)out : buffers[1].floats);
        if (values.data != out)
            cast(out, converter->to, values.data, values.type, values.count);
    }
}

INLINE void reverse(uint8_t *restrict out, const uint8_t *restrict in, size_t count, size_t size) {
    for (size_t at = 0; at < count; at++)
        memcpy(out + at * size, in + (count - 1 - at) * size, size);
}

VECTORISED(void, convert_mirrored,
           (const Converter *converter, uint8_t *out, const uint8_t *in, size_t count),
           (converter, out, in, count)) {
    Block mirrored;
    size_t in_size = type_size(converter->from);
    for (size_t done = 0, taken; done < count; done += taken) {
        taken = min64(sizeof mirrored / in_size, count - done);
        FOR_SIZE(in_size, reverse, mirrored.bytes, in + (count - done - taken) * in_size, taken);
        convert(converter, out + done * type_size(converter->to), mirrored.bytes, taken);
    }
}

bool converts_to_padding(const Converter *converter, const void *value) {
    uint64_t delivered = 0;
    convert_in_cache(converter, (uint8_t *)&delivered, value, 1);
    return delivered == converter->padding;
}

INLINE void repeat_item(uint8_t *out, uint64_t bits, size_t count, size_t size) {
    for (size_t at = 0; at < count; at++)
        memcpy(out + at * size, &bits, size);
}

VECTORISED(void, fill, (void *out, uint64_t bits, size_t count, size_t size),
           (out, bits, count, size)) {
    FOR_SIZE(size, repeat_item, out, bits, count);
}
