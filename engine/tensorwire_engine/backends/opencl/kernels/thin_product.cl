// A product of a few rows with large weights, on tensor cores. Reading the weights bounds it, so each one is read by
// the work-item that passes it to an mma instruction, and a quantized one is unpacked in its registers.
//
// A work-group takes BANDS bands of 16 outputs and OCTETS octets of 8 rows, and its warps share out k. At each step a
// work-item takes a chunk, 16 bytes, of each of its outputs' weights, and the matching terms of its rows. Those are not
// the k that mma expects of it, but a sum may take its terms in any order. Chunks are copied to local memory a round of
// STEPS steps ahead: the assembler would move plain loads down to their use. Terms are loaded SRC_STEPS steps ahead.
//
// The host defines SRC, an operand; IS_BF16, or else src is f16; BITS and IS_SIGNED, of the weights; GROUP_CHUNKS, the
// chunks that share a scale, or 0 without scales; EACH_SUM, which gives each of SUMS sums its number, its weights'
// operand, its scale and its zero point; and RESULT, which stores a formula of `sum`.
// SIZES: rows, outputs, chunks, row_tiles. Operands' lines run along the outputs, and their lanes along the rows.

#define WARPS (GROUP / 32)
#define STEPS 4
#define ROUND (WARPS * STEPS * 4)  // in chunks
#define OWN_OUTPUTS (2 * BANDS)
#define VECTORS (16 / BITS)        // of src, for each chunk

#define RING_BYTES (STEPS * SUMS * OWN_OUTPUTS * GROUP * 16)
#define RING(step, sum, i) (shared + ((((step) * SUMS + (sum)) * OWN_OUTPUTS + (i)) * GROUP + id) * 16)
#define PITCH (16 * BANDS + 4)
#define PART_BYTES (WARPS * SUMS * 8 * OCTETS * PITCH * 4)
#define PART(warp, sum, row) ((local float *)shared + (((warp) * SUMS + (sum)) * 8 * OCTETS + (row)) * PITCH)

typedef union {
    uint4 vectors[VECTORS];
    uint pairs[4 * VECTORS];
} Terms;

// An integer becomes a float by being put into the mantissa of BASE, whose last bit is worth 1.
#define BASE (IS_BF16 ? 128 : 1024)
#define BASE_BITS (IS_BF16 ? 0x4300 : 0x6400)
#define ONE_BITS (IS_BF16 ? 0x3F80 : 0x3C00)
#define NEGATIVE 0x8000
#define TWICE(bits) ((uint)(bits) * 0x10001u)
#define PAIR_OF(x) (IS_BF16 ? pair_bf16(x, x) : pair_f16(x, x))
#define PAIR_FMA(a, b, c) (IS_BF16 ? pair_fma_bf16(a, b, c) : pair_fma_f16(a, b, c))
#define PAIR_ADD(a, b) PAIR_FMA(a, TWICE(ONE_BITS), b)

// Only the multiplication by the scale rounds.
INLINE Terms unpacked(uint4 chunk, uint scale, int zero_point) {
    Terms terms;
    uint words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#if BITS == 16
    terms.vectors[0] = chunk;
#elif BITS == 8
    int middle = IS_SIGNED ? 0 : 128;
    EACH(i, 8) {  // a signed byte is its low seven bits less its top one
        uint bytes = interleaved(words[i / 2]) >> i % 2 * 8;
        uint top = masked_xor(bytes, TWICE(128), TWICE(NEGATIVE | BASE_BITS | middle));
        terms.pairs[i] = PAIR_ADD(masked_xor(bytes, TWICE(127), TWICE(BASE_BITS)), top);
        if (zero_point != middle) terms.pairs[i] = PAIR_ADD(terms.pairs[i], PAIR_OF(middle - zero_point));
    }
#else
    uint offset = PAIR_OF(BASE + 15 - zero_point);  // exact for any byte, as BASE + zero_point would not be
    EACH(i, 16) {
        uint codes = interleaved(words[i / 2 % 4]) >> (i % 2 * 8 + i / 8 * 4);
        terms.pairs[i] = PAIR_ADD(masked_xor(codes, TWICE(15), TWICE(NEGATIVE | BASE_BITS | 15)), offset);
    }
#endif
    if (GROUP_CHUNKS) EACH(i, 4 * VECTORS) terms.pairs[i] = PAIR_FMA(terms.pairs[i], TWICE(scale), TWICE(NEGATIVE));
    return terms;
}

// Where a chunk's scale and first term are. Both add up over a round's start, a step and a work-item's own chunk, so
// a step's share is a constant in the instruction. The high halves of 4-bit codes go with a group's later terms.
#define GROUP_OF(chunk) (GROUP_CHUNKS ? (chunk) / (GROUP_CHUNKS + !GROUP_CHUNKS) : 0)
#define TERM_OF(chunk) (BITS == 4 ? ((chunk) + GROUP_OF(chunk) * GROUP_CHUNKS) * 16 : (chunk) * 8 * VECTORS)
#define VECTOR_OF(i) (BITS == 4 ? (i) % 2 * 8 + (i) / 2 * GROUP_CHUNKS * 16 : (i) * 8)
#define IS_DUE(first, step) ((first) + own_chunk + 4 * (step) < table->chunks)

#define START_OF(o, output, row) POINTER(o, OFFSET(o, output, row))
#define LOAD_SRC(slot, first, step) EACH(octet, OCTETS) EACH(i, VECTORS) {                      \
        index_t row = first_row + 8 * octet + quad;                                             \
        global const ushort *terms = START_OF(SRC, 0, row) + TERM_OF((first) + own_chunk);      \
        src[slot][octet].vectors[i] = load_chunk(terms + TERM_OF(4 * (step)) + VECTOR_OF(i),    \
                                                 IS_DUE(first, step) & (row < table->rows));    \
    }

// Starts to get this step's weights for the round that begins at chunk `ahead`.
#define OF_GROUP(o) (is_due ? (START_OF(o, output, 0) + GROUP_OF(ahead + own_chunk))[GROUP_OF(4 * step)] : 0)
#define FETCH(sum, WEIGHTS, SCALE, ZERO_POINT) EACH(i, OWN_OUTPUTS) {                           \
        index_t output = min(first_output + 8 * i + quad, table->outputs - 1);                  \
        global const uint4 *chunks = (global const uint4 *)START_OF(WEIGHTS, output, 0);        \
        bool is_due = IS_DUE(ahead, step);                                                      \
        stream_chunk(RING(step, sum, i), chunks + (ahead + own_chunk) + 4 * step, is_due);      \
        scales[step][sum][i] = SCALE;                                                           \
        zero_points[step][sum][i] = ZERO_POINT;                                                 \
    }

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void thin_product(BUFFERS, TABLE_ARGUMENT) {
    MOVE_TO_BASES
    LOCAL_MEMORY(shared, RING_BYTES > PART_BYTES ? RING_BYTES : PART_BYTES)
    uint id = get_local_id(0), warp = id / 32, quad = id % 32 / 4, own_chunk = warp * STEPS * 4 + id % 4;
    index_t output_tile = (index_t)get_group_id(0) / table->row_tiles, first_output = output_tile * 16 * BANDS;
    index_t first_row = ((index_t)get_group_id(0) - output_tile * table->row_tiles) * 8 * OCTETS;
    index_t at[OPERANDS], ahead = 0;
    EACH_OPERAND at[o] = table->starts[o];

    int scales[STEPS][SUMS][OWN_OUTPUTS], zero_points[STEPS][SUMS][OWN_OUTPUTS];
    Terms src[SRC_STEPS][OCTETS];
    EACH(step, STEPS) {
        if (step < SRC_STEPS) LOAD_SRC(step, 0, step)
        EACH_SUM(FETCH)
        END_COPIES
    }
    float sums[SUMS][BANDS][OCTETS][4] = {0};
    _Pragma("unroll 1") for (index_t first = 0; first < table->chunks; first = ahead) {
        ahead += ROUND;
        EACH(step, STEPS) {
            AWAIT_OWN_COPIES(STEPS - 1)
            EACH(sum, SUMS) EACH(band, BANDS) {
                Terms own[2];
                EACH(i, 2) {
                    int j = 2 * band + i;
                    uint4 chunk = *(local uint4 *)RING(step, sum, j);
                    own[i] = unpacked(chunk, scales[step][sum][j], zero_points[step][sum][j]);
                }
                EACH(k, 2 * VECTORS) EACH(octet, OCTETS) {
                    uint left[4];
                    EACH(i, 4) left[i] = own[i % 2].pairs[2 * k + i / 2];
                    MMA(sums[sum][band][octet], left, (src[step % SRC_STEPS][octet].pairs + 2 * k));
                }
            }
            LOAD_SRC(step % SRC_STEPS, step + SRC_STEPS < STEPS ? first : ahead, (step + SRC_STEPS) % STEPS)
            if (ahead < table->chunks) { EACH_SUM(FETCH) }
            END_COPIES
        }
    }

    AWAIT_COPIES(0)  // the warps' parts take the memory of the ring
    EACH(sum, SUMS) EACH(band, BANDS) EACH(octet, OCTETS) EACH(i, 4)
        PART(warp, sum, 8 * octet + id % 4 * 2 + i % 2)[16 * band + quad + i / 2 * 8] = sums[sum][band][octet][i];
    barrier(CLK_LOCAL_MEM_FENCE);
    _Pragma("unroll 1") for (uint place = id; place < 16 * BANDS * 8 * OCTETS; place += GROUP) {
        uint row = place / (16 * BANDS), output = place % (16 * BANDS);
        if (first_row + row >= table->rows || first_output + output >= table->outputs) continue;
        float sum[SUMS] = {0};
        EACH(own, SUMS) EACH(part, WARPS) sum[own] += PART(part, own, row)[output];
        EACH_OPERAND at[o] = table->starts[o];
        EACH_OPERAND at[o] = OFFSET(o, first_output + output, first_row + row);
        RESULT
    }
}
