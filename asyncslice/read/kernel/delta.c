/* The delta codec. docs/store-format.md specifies the bytes. */
#include "codecs.h"

enum { DELTA_HEADER = 12, DELTA_BAND = 32, VERSION = 1, RUN = 16 };
enum { REPEATED_ROW, PACKED_ROW };

/* Bits per value by code, and the code that holds a number of bits. */
static const size_t WIDTHS[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 16, 16, 16, 16};
static const uint8_t CODES[17] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 11, 12, 12, 12, 12};

/* At these widths a value lies within two bytes. Shuffling them into its lane and multiplying puts
 * it at the lane's top, from where an arithmetic shift extends its sign. `bytes` counts within the
 * halves of the 32 bytes whose middle is that of the run. */
static struct {
    _Alignas(128) uint8_t bytes[2 * RUN];
    uint16_t factors[RUN];
    int64_t shift[2];
} unpacking[16];

/* By a byte of codes, the bytes that its two runs take. */
static uint8_t strip_sizes[256];

__attribute__((constructor)) static void prepare_tables(void) {
    for (int code = 0; code < 16; code++) {
        int width = WIDTHS[code];
        for (int lane = 0; lane < RUN; lane++) {
            int bit = lane % 8 * width, byte = (lane < 8 ? RUN - width : 0) + bit / 8;
            unpacking[code].bytes[2 * lane] = byte;
            unpacking[code].bytes[2 * lane + 1] = byte + 1;
            unpacking[code].factors[lane] = width ? 1 << (16 - width - bit % 8) : 0;
        }
        unpacking[code].shift[0] = 16 - width;
    }
    for (int codes = 0; codes < 256; codes++)
        strip_sizes[codes] = 2 * (WIDTHS[codes & 15] + WIDTHS[codes >> 4]);
}

INLINE size_t delta_bands(size_t rows) { return divide_up(rows, DELTA_BAND); }
/* The bytes before the first band: the header, and where each band ends. */
INLINE size_t delta_head_size(size_t bands) { return DELTA_HEADER + 4 * bands; }
INLINE size_t run_count(size_t width) { return (width + RUN - 1) / RUN; }
INLINE size_t code_bytes(size_t width) { return (run_count(width) + 1) / 2; }

size_t delta_slack(size_t width) { return 1 + code_bytes(width) * (1 + 2 * STRIP) + SLACK; }

size_t delta_bound(Pixels pixels) {
    return delta_head_size(delta_bands(pixels.rows)) + pixels_size(pixels) +
           delta_slack(pixels.width);
}

/* Decoding. `above` and `out` may be the same row. */

_Static_assert(STRIP == 2 * RUN, "A byte of codes must stand for one strip.");

INLINE void add_run_portable(const uint8_t *in, size_t code, const uint8_t *above, uint8_t *out,
                             size_t item_size) {
    uint8_t sums[2 * RUN];
    size_t width = WIDTHS[code];
    for (size_t lane = 0; lane < RUN; lane++) {
        uint16_t top = load_u16(in + lane * width / 8) * (uint32_t)unpacking[code].factors[lane];
        uint16_t sum = item_size == 1 ? above[lane] : load_u16(above + 2 * lane);
        sum += (int16_t)top >> (16 - width);
        memcpy(sums + lane * item_size, &sum, item_size);
    }
    memcpy(out, sums, RUN * item_size);
}

#ifdef VECTOR_NAME
VECTOR static inline void add_run_vector(const uint8_t *in, size_t code, const uint8_t *above,
                                         uint8_t *out, size_t item_size) {
    typedef uint8_t LowBytes OF_SIZE(VECTOR_SIZE / 2);
    in +=
        WIDTHS[code]; /* What this loads before the run is at most the frame's header and table. */
    for (size_t lane = 0; lane < RUN; lane += VECTOR_SIZE / 2) {
        Bytes places = *(const Bytes *)(unpacking[code].bytes + 2 * lane);
        Words values = (Words)pick(*(const Bytes *)(in - RUN + 2 * lane), places);
        values *= *(const Words *)(unpacking[code].factors + lane);
        values = shift_right(values, unpacking[code].shift);
        if (item_size == 1)
            *(LowBytes *)(out + lane) =
                __builtin_convertvector(values, LowBytes) + *(const LowBytes *)(above + lane);
        else
            *(Words *)(out + 2 * lane) = values + *(const Words *)(above + 2 * lane);
    }
}
#endif

INLINE void copy_strips(uint8_t *out, const uint8_t *in, size_t size) {
    for (size_t at = 0; at < size; at += STRIP) {
        Bytes32 same = *(const Bytes32 *)(in + at);
        *(Bytes32 *)(out + at) = same;
    }
}

INLINE size_t strips_size(const uint8_t *codes, const uint8_t *end) {
    size_t size = 0;
    while (codes < end)
        size += strip_sizes[*codes++];
    return size;
}

/* Gives the row's end. After an odd number of runs, the last code counts for nothing. */
INLINE const uint8_t *add_row(const Delta *delta, uint8_t *out, size_t item_size,
                              bool use_vectors) {
    const uint8_t *codes = delta->next + delta->column / STRIP, *above = delta->above;
    const uint8_t *last = codes + code_bytes(delta->columns);
    const uint8_t *end = delta->next + code_bytes(delta->width);
    const uint8_t *in = end + strips_size(delta->next, codes);
    size_t step = RUN * item_size, spare = run_count(delta->width) % 2 ? end[-1] >> 4 : 0;
    for (; codes < last; codes++, above += 2 * step, out += 2 * step) {
        size_t both = *codes, first = both & 15, second = both >> 4;
        if (item_size == 1 && !both) { /* As in most of a label map. */
            copy_strips(out, above, STRIP);
            continue;
        }
        CHOOSE(add_run, in, first, above, out, item_size);
        in += 2 * WIDTHS[first];
        CHOOSE(add_run, in, second, above + step, out + step, item_size);
        in += 2 * WIDTHS[second];
    }
    return in + strips_size(last, end) - 2 * WIDTHS[spare];
}

Status delta_open(Delta *delta, const uint8_t *frame, size_t frame_size, Pixels expected) {
    size_t item_size = expected.item_size, width = expected.width, rows = expected.rows;
    *delta = (Delta){.frame = frame,
                     .frame_size = frame_size,
                     .item_size = item_size,
                     .width = width,
                     .rows = rows};
    if (frame_size < delta_head_size(delta_bands(rows)) || frame[1] != item_size ||
        load_u32(frame + 4) != width || load_u32(frame + 8) != rows)
        return WRONG_SIZE;
    bool known = frame[0] == VERSION && item_size <= 2 && load_u16(frame + 2) == DELTA_BAND;
    return known ? OK : MALFORMED;
}

static size_t band_size(const Delta *delta, size_t band) {
    return min64(DELTA_BAND, delta->rows - band * DELTA_BAND) * delta->width * delta->item_size;
}

/* Leaves `above` NULL if the band is stored as it is, and else points it at zeros in `row`. */
static Status enter_band(Delta *delta, size_t band, uint8_t *row) {
    const uint8_t *ends = delta->frame + DELTA_HEADER;
    size_t head_size = delta_head_size(delta_bands(delta->rows));
    size_t start = band ? load_u32(ends + 4 * (band - 1)) : head_size;
    size_t end = load_u32(ends + 4 * band);
    if (start < head_size || start >= end || end > delta->frame_size)
        return MALFORMED;
    delta->next = delta->frame + start;
    delta->band_end = delta->frame + end;
    delta->row = band * DELTA_BAND;
    bool packed = end - start != band_size(delta, band);
    delta->above = packed ? memset(row, 0, delta->columns * delta->item_size) : NULL;
    return OK;
}

INLINE Status next_row(Delta *delta, uint8_t *out, size_t item_size, bool use_vectors) {
    size_t size = delta->columns * item_size;
    delta->row++;
    if (!delta->above) {
        copy_strips(out, delta->next + delta->column * item_size, size);
        delta->next += delta->width * item_size;
        return OK;
    }
    uint8_t kind = *delta->next++;
    if (kind == PACKED_ROW) {
        delta->next = add_row(delta, out, item_size, use_vectors);
        delta->above = out;
    } else if (kind == REPEATED_ROW) {
        copy_strips(out, delta->above, size); /* `above` stays, so no copy waits for the last. */
    } else {
        return MALFORMED;
    }
    bool is_last = delta->row % DELTA_BAND == 0 || delta->row == delta->rows;
    bool fits = is_last ? delta->next == delta->band_end : delta->next < delta->band_end;
    return fits ? OK : MALFORMED;
}

/* Decodes the rows of one band up to `end`. Those before `first` only lead up to it. It works on a
 * copy of the decoder's state, which then stays in registers. */
INLINE Status decode_rows(Delta *decoder, size_t first, size_t end, RowView view, size_t item_size,
                          bool use_vectors) {
    Delta delta = *decoder;
    while (delta.row < end) {
        TRY(next_row(&delta, view.data, item_size, use_vectors));
        view.data += delta.row > first ? view.stride : 0;
    }
    decoder->row = delta.row;
    decoder->next = delta.next;
    decoder->above = delta.above;
    return OK;
}

static VECTORISED(Status, decode_band, (Delta * delta, size_t first, size_t end, RowView view),
                  (delta, first, end, view)) {
    return delta->item_size == 1 ? decode_rows(delta, first, end, view, 1, use_vectors)
                                 : decode_rows(delta, first, end, view, 2, use_vectors);
}

Status delta_rows(Delta *delta, Region region, RowView view, bool continues) {
    delta->row = continues ? delta->row : SIZE_MAX;
    delta->column = region.column;
    delta->columns = region.columns;
    for (size_t row = region.row, end = row + region.rows, stop; row < end; row = stop) {
        if (delta->row > row || delta->row <= row - row % DELTA_BAND)
            TRY(enter_band(delta, row / DELTA_BAND, view.data));
        stop = min64(end, round_up(row + 1, DELTA_BAND));
        TRY(decode_band(delta, row, stop, view));
        view.data += (stop - row) * view.stride;
    }
    return OK;
}

/* Encoding. */

/* Joins two groups of four values of `width` bits, and writes them. */
INLINE void write_eight(uint8_t *out, uint64_t first, uint64_t second, size_t width) {
    size_t whole = width / 2; /* The bytes that the first fills. It may fill half of one more. */
    second = second << width % 2 * 4 | first >> 4 * whole >> 4 * whole;
    memcpy(out, &first, sizeof first);
    memcpy(out + whole, &second, sizeof second);
}

/* Packs a run of differences, gives its code, and may write 2 * RUN + 8 bytes. */
INLINE size_t pack_run(const int16_t *differences, uint8_t *out) {
    typedef uint16_t Ones OF_SIZE(2 * RUN);
    typedef uint32_t Twos OF_SIZE(2 * RUN);
    typedef uint64_t Fours OF_SIZE(2 * RUN);
    Ones run = *(const Ones *)differences;
    /* A signed value needs the bits up to the highest that differs from the one below it. */
    Fours changes = (Fours)(run ^ run << 1);
    uint64_t any = changes[0] | changes[1] | changes[2] | changes[3];
    if (!any) /* As in most of a label map. */
        return 0;
    any |= any << 32;
    uint32_t code = CODES[16 - __builtin_clzll(any | any << 16)], width = WIDTHS[code];
    uint32_t mask = (1 << width) - 1;
    Fours twos = (Fours)(((Twos)run & mask) | ((Twos)run >> 16 & mask) << width);
    Fours fours = (twos & UINT32_MAX) | twos >> 32 << 2 * width;
    write_eight(out, fours[0], fours[1], width);
    write_eight(out + width, fours[2], fours[3], width);
    return code;
}

/* `differences` has space for whole runs, and holds zeros beyond the row. */
static VECTORISED(uint8_t *, pack_row,
                  (const uint8_t *row, const uint8_t *above, size_t item_size, size_t width,
                   int16_t *restrict differences, uint8_t *codes),
                  (row, above, item_size, width, differences, codes)) {
    if (item_size == 1)
        for (size_t at = 0; at < width; at++)
            differences[at] = (int8_t)(row[at] - above[at]);
    else
        for (size_t at = 0; at < width; at++)
            differences[at] = (int16_t)(load_u16(row + 2 * at) - load_u16(above + 2 * at));
    uint8_t *out = codes + code_bytes(width);
    for (size_t run = 0; run < run_count(width); run++) {
        size_t code = pack_run(differences + run * RUN, out);
        codes[run / 2] = run % 2 ? codes[run / 2] | code << 4 : code;
        out += 2 * WIDTHS[code];
    }
    return out;
}

/* Gives the band's end. `scratch` is a row of differences, and then one of zeros. */
static uint8_t *encode_band(const uint8_t *voxels, size_t item_size, size_t width, size_t rows,
                            int16_t *scratch, uint8_t *start) {
    size_t row_size = width * item_size;
    const uint8_t *above = (uint8_t *)(scratch + RUN * run_count(width));
    uint8_t *out = start, *unpacked_end = start + rows * row_size;
    for (size_t number = 0; number < rows && out < unpacked_end; number++) {
        const uint8_t *row = voxels + number * row_size;
        bool repeated = !memcmp(row, above, row_size);
        *out++ = repeated ? REPEATED_ROW : PACKED_ROW;
        if (!repeated)
            out = pack_row(row, above, item_size, width, scratch, out);
        above = row;
    }
    if (out < unpacked_end)
        return out;
    memcpy(start, voxels, rows * row_size);
    return unpacked_end;
}

Status delta_encode(Pixels pixels, uint8_t *out, size_t *size) {
    size_t item_size = pixels.item_size, width = pixels.width, rows = pixels.rows;
    size_t scratch_size = 4 * RUN * run_count(width);
    SCOPED int16_t *scratch = scratch_alloc(scratch_size);
    if (!scratch)
        return NO_MEMORY;
    memset(scratch, 0, scratch_size);
    uint32_t header[] = {VERSION | item_size << 8 | DELTA_BAND << 16, width, rows};
    memcpy(out, header, DELTA_HEADER);
    uint32_t end = delta_head_size(delta_bands(rows));
    for (size_t band = 0; band < delta_bands(rows); band++) {
        size_t first = band * DELTA_BAND, count = min64(DELTA_BAND, rows - first);
        const uint8_t *from = pixels.data + first * width * item_size;
        end = encode_band(from, item_size, width, count, scratch, out + end) - out;
        memcpy(out + DELTA_HEADER + 4 * band, &end, sizeof end);
    }
    *size = end;
    return OK;
}
