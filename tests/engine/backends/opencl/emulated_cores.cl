// Stands in for kernels/tensor_cores.cl where there are no tensor cores, so that the code around it can run.
// The test defines LEFT_TYPE, RIGHT_TYPE and ITEM_BYTES.

#undef EACH
#define EACH(i, count) _Pragma("unroll 1") for (int i = 0; i < (count); i++)
#define LOCAL_MEMORY(name, bytes)      \
    local uint4 storage[(bytes) / 16]; \
    local uint exchange[GROUP * 32];   \
    local uchar *name = (local uchar *)storage;

static void copy_cut_chunk(local uchar *to, global const void *from, uint bytes) {
    // The real one faults on an address that is not a multiple of 16.
    EACH(i, 16) to[i] = bytes && (size_t)from % 16 ? 0x7F : i < bytes ? ((global const uchar *)from)[i] : 0;
}
static void copy_chunk(local uchar *to, global const void *from, bool is_inside) {
    copy_cut_chunk(to, from, is_inside ? 16 : 0);
}

static uint4 load_chunk(global const void *from, bool is_due) {
    return !is_due ? (uint4)0 : (size_t)from % 16 ? (uint4)0x7FFF7FFF : *(global const uint4 *)from;
}

#define stream_chunk copy_chunk
#define interleaved(word) as_uint(as_uchar4(word).s0213)
#define masked_xor(word, mask, bits) (((word) & (mask)) ^ (bits))
#define AWAIT_OWN_COPIES(pending)
#define prefetch_line(at)
#define END_COPIES
#define AWAIT_COPIES(pending) barrier(CLK_LOCAL_MEM_FENCE);
#define START_PRODUCTS
#define END_PRODUCTS
#define AWAIT_PRODUCTS(pending)
#define PIN(sums, count)
#define PIN_HELD(pairs, count)
#define own_warp_group() (get_local_id(0) / WARP_GROUP)
#define quick_exp2 exp2
#define pair_bf16(first, second) (narrow_bf16(first) | (uint)narrow_bf16(second) << 16)
#define pair_f16(first, second) (narrow_f16(first) | (uint)narrow_f16(second) << 16)
#define PAIR_FMA_OF(TYPE)                                                                                     \
    static uint pair_fma_##TYPE(uint a, uint b, uint c) {                                                     \
        float first = fma(widen_##TYPE(a), widen_##TYPE(b), widen_##TYPE(c));                                 \
        return pair_##TYPE(first, fma(widen_##TYPE(a >> 16), widen_##TYPE(b >> 16), widen_##TYPE(c >> 16))); \
    }
PAIR_FMA_OF(bf16)
PAIR_FMA_OF(f16)

#define from_lane(own, lane) from_lane_through(exchange, own, lane)
INLINE uint from_lane_through(local uint *exchange, uint own, uint lane) {
    exchange[get_local_id(0)] = own;
    barrier(CLK_LOCAL_MEM_FENCE);
    own = exchange[get_local_id(0) / 32 * 32 + (lane & 31)];
    barrier(CLK_LOCAL_MEM_FENCE);
    return own;
}

static local uchar *item_at(SharedTile tile, uint side, uint k) {
    uint row = tile.transposed ? k : side, byte = (tile.transposed ? side : k) * ITEM_BYTES;
    return chunk_at(tile, row, byte / 16) + byte % 16;
}
#define widen_s8(item) (item)
#define widen_u8(item) (item)
#define WIDENED(TYPE, item) widen_##TYPE(item)
#define ITEM_OF(TYPE, tile, side, k) WIDENED(TYPE, *(local TYPE *)item_at(tile, side, k))
#define LEFT_OF(TYPE, pair, k) WIDENED(TYPE, (ushort)((pair) >> (k) % 2 * 16))

#define MULTIPLY(NAME, sums, bands, width, a, b, steps, adds) EACH(band, bands) EACH(i, width / 2) {               \
        sum_t sum = adds ? sums[band * width / 2 + i] : 0;                                                         \
        EACH(k, steps * 32 / ITEM_BYTES)                                                                           \
            sum += ITEM_OF(LEFT_TYPE, from_band(a, band), ROW_OF(i), k) * ITEM_OF(RIGHT_TYPE, b, COLUMN_OF(i), k); \
        sums[band * width / 2 + i] = sum;                                                                          \
    }

#define MULTIPLY_HELD(NAME, sums, width, pairs, b, steps)                                                         \
    EACH(i, steps * 4) exchange[get_local_id(0) * 32 + i] = pairs[i];                                             \
    barrier(CLK_LOCAL_MEM_FENCE);                                                                                 \
    EACH(i, width / 2) EACH(k, steps * 16) {                                                                      \
        uint holder = get_local_id(0) / 4 * 4 + k % 8 / 2, pair = k / 8 * 2 + i / 2 % 2;                          \
        sums[i] += LEFT_OF(LEFT_TYPE, exchange[holder * 32 + pair], k) * ITEM_OF(RIGHT_TYPE, b, COLUMN_OF(i), k); \
    }                                                                                                             \
    barrier(CLK_LOCAL_MEM_FENCE);

// mma.m16n8k16, with the fragments of the PTX manual.
#undef MMA
#define MMA(sums, a, b)                                                                                     \
    EACH(i, 6) exchange[get_local_id(0) * 6 + i] = i < 4 ? a[i] : b[i - 4];                                 \
    barrier(CLK_LOCAL_MEM_FENCE);                                                                           \
    EACH(i, 4) EACH(term, 16) {                                                                             \
        uint lane = get_local_id(0) % 32, first = get_local_id(0) - lane + term % 8 / 2;                    \
        uint left_pair = exchange[(first + lane / 4 * 4) * 6 + term / 8 * 2 + i / 2];                       \
        uint right_pair = exchange[(first + (lane % 4 * 2 + i % 2) * 4) * 6 + 4 + term / 8];                \
        sums[i] += LEFT_OF(LEFT_TYPE, left_pair, term) * LEFT_OF(LEFT_TYPE, right_pair, term);              \
    }                                                                                                       \
    barrier(CLK_LOCAL_MEM_FENCE);
