// NVIDIA's tensor cores and asynchronous copies, from sm_80 on. tensor_cores.py writes the instructions that vary.
//
// A step is 32 bytes of k. The host defines WGMMA; sum_t and SUM_REGISTER; and the instructions, whose text depends
// on their types and width: with WGMMA one under each name that MULTIPLY is given, else MMA.

// Only a static array may be larger than the 48 KiB that the driver reports.
#define LOCAL_MEMORY(name, bytes)                                     \
    local uint4 storage[(bytes) / 16] __attribute__((aligned(1024))); \
    local uchar *name = (local uchar *)storage;
#define ADDRESS(pointer) ((uint)(size_t)(pointer))

// Starts to copy a chunk, or zeros. With `stream_chunk`, memory sends the chunk's whole cache line at once.
#define CHUNK_COPY(NAME, hint)                                                       \
    INLINE void NAME(local uchar *to, global const void *from, bool is_inside) {     \
        asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; "                        \
                     "cp.async.cg.shared.global" hint " [%0], [%1], 16, p; }"        \
                     :: "r"(ADDRESS(to)), "l"(from), "r"((uint)is_inside) : "memory"); \
    }
CHUNK_COPY(copy_chunk, "")
CHUNK_COPY(stream_chunk, ".L2::128B")

// Starts to copy the first `bytes` of a chunk, and fills the rest with zeros.
INLINE void copy_cut_chunk(local uchar *to, global const void *from, uint bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(ADDRESS(to)), "l"(from), "r"(bytes) : "memory");
}

INLINE void prefetch_line(global const void *at) { asm volatile("prefetch.global.L2 [%0];" :: "l"(at)); }

// Loads a chunk, or gives zeros.
INLINE uint4 load_chunk(global const void *from, bool is_due) {
    uint x = 0, y = 0, z = 0, w = 0;
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(x), "+r"(y), "+r"(z), "+r"(w) : "l"(from), "r"((uint)is_due));
    return (uint4)(x, y, z, w);
}

// Bytes 0, 2, 1 and 3 of a word.
INLINE uint interleaved(uint word) {
    asm("prmt.b32 %0, %0, 0, 0x3120;" : "+r"(word));
    return word;
}

// (word & mask) ^ bits. With two constants, the compiler would take two instructions.
INLINE uint masked_xor(uint word, uint mask, uint bits) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "r"(mask), "r"(bits));
    return word;
}

#define END_COPIES asm volatile("cp.async.commit_group;" ::: "memory");

// Waits until the work-item's copies have landed, except the last `pending` groups; and until every work-item's have.
#define AWAIT_OWN_COPIES(pending) asm volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory");
#define AWAIT_COPIES(pending)                \
    AWAIT_OWN_COPIES(pending)                \
    HOPPER("fence.proxy.async.shared::cta;") \
    barrier(CLK_LOCAL_MEM_FENCE);

// The value that another lane of the warp passes.
INLINE uint from_lane(uint own, uint lane) {
    asm volatile("shfl.sync.idx.b32 %0, %0, %1, 31, -1;" : "+r"(own) : "r"(lane));
    return own;
}

// The shuffle tells the compiler that the result is uniform within a warp.
INLINE uint own_warp_group(void) {
    return GROUP == WARP_GROUP ? 0 : from_lane(get_local_id(0) / WARP_GROUP, 0);
}

INLINE float quick_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// A long epilogue takes more time than its product. Where every result is rounded to bf16 or f16, these stand in
// for the full-precision functions, in half the instructions. The host defines NARROW_RESULTS then.
#if NARROW_RESULTS
// 2 to the power of a minimax polynomial. Its error is below 4e-6, and below 1e-4 of the result up to x = 3.
INLINE float quick_erfc(float x) {
    const float terms[] = {-1.32875384e-5f, 3.84444458e-4f, -4.67400905e-3f, 0.0325112157f, -0.150704443f,
                           -0.918022394f, -1.62789667f};
    float a = minimum(fabs(x), 10), fit = terms[0];
    _Pragma("unroll") for (int i = 1; i < 7; i++) fit = fma(fit, a, terms[i]);
    float tail = quick_exp2(fit * a);
    return x < 0 ? 2 - tail : tail;
}
INLINE float quick_exp(float x) { asm("ex2.approx.f32 %0, %1;" : "=f"(x) : "f"(x * M_LOG2E_F)); return x; }
INLINE float quick_div(float a, float b) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b)); return a * b; }
#undef erfc
#undef exp
#define erfc quick_erfc
#define exp quick_exp
#define approximate_div quick_div
#endif

#define PAIR(DTYPE)                                                                        \
    INLINE uint pair_##DTYPE(float first, float second) {                                  \
        uint pair;                                                                         \
        asm("cvt.rn." #DTYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first)); \
        return pair;                                                                       \
    }                                                                                      \
    INLINE uint pair_fma_##DTYPE(uint a, uint b, uint c) {                                 \
        asm("fma.rn." #DTYPE "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));             \
        return a;                                                                          \
    }
PAIR(bf16)
PAIR(f16)

// MULTIPLY and MULTIPLY_HELD stand between START_PRODUCTS and END_PRODUCTS, and may still be running after them.
// The compiler does not know that, so their registers are pinned before the start and after the wait.
#define START_PRODUCTS HOPPER("wgmma.fence.sync.aligned;")
#define END_PRODUCTS HOPPER("wgmma.commit_group.sync.aligned;")
#define AWAIT_PRODUCTS(pending) HOPPER("wgmma.wait_group.sync.aligned " TEXT(pending) ";")
#define PIN(sums, count) EACH(i, count) asm volatile("" : SUM_REGISTER(sums[i]) :: "memory");
#define PIN_HELD(pairs, count) EACH(i, count) asm volatile("" : "+r"(pairs[i]) :: "memory");
#define TEXT(number) #number

#if WGMMA
// The OpenCL compiler refuses these instructions, so they pass through it as comments.
#define HOPPER(instruction) asm volatile("//sm_90a " instruction ::: "memory");

// A wgmma matrix descriptor: the start, the distances between panels and between groups of 8 rows,
// and the 128-byte swizzle.
INLINE ulong descriptor(SharedTile tile, int step) {
    uint offset = tile.transposed ? step * 16 * 128 : step / 4 * tile.rows * 128 + step % 4 * 32;
    uint low = (ADDRESS(tile.start) >> 4 & 0x3FFF) + (offset >> 4) + ((tile.transposed ? tile.rows * 8 : 1) << 16);
    return low | 64UL << 32 | 1UL << 62;
}

// Multiplies two shared tiles over `steps`, into sums[bands][width / 2]. With `adds`, it accumulates.
#define MULTIPLY(NAME, sums, bands, width, a, b, steps, adds) EACH(step, steps) EACH(band, bands) \
    NAME((sums + band * width / 2), descriptor(from_band(a, band), step), descriptor(b, step), (uint)(adds || step));

// The left factor is held in registers, as pairs in the order of another product's sums.
#define MULTIPLY_HELD(NAME, sums, width, pairs, b, steps) \
    EACH(step, steps) NAME(sums, (pairs + 4 * step), descriptor(b, step), 1u);
#else
#define HOPPER(instruction)

// Loads one step of 16 rows or columns from `side` on, as four 8x8 matrices. Each 8 lanes address the rows of one.
INLINE void load_matrices(uint *to, SharedTile tile, uint side, int step, bool is_left) {
    uint lane = get_local_id(0) % 32, odd = lane / 8 % 2, late = lane / 16;
    uint side_half = is_left ? odd : late, k_half = is_left ? late : odd;
#define LOAD_MATRICES(how, row, chunk)                                                     \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(ADDRESS(chunk_at(tile, row, chunk))))
    if (tile.transposed) LOAD_MATRICES(".trans", step * 16 + k_half * 8 + lane % 8, side / 8 + side_half);
    else LOAD_MATRICES("", side + side_half * 8 + lane % 8, step * 2 + k_half);
}

#define MULTIPLY_STEP(sums, bands, width, left, b) EACH(column, width / 16) {                        \
        uint right[4];                                                                               \
        load_matrices(right, b, column * 16, step, false);                                           \
        EACH(band, bands) EACH(i, 2)                                                                 \
            MMA((sums + band * width / 2 + column * 8 + i * 4), (left + band * 4), (right + i * 2)); \
    }

#define MULTIPLY(NAME, sums, bands, width, a, b, steps, adds)                                       \
    if (!adds) EACH(i, bands * width / 2) sums[i] = 0;                                              \
    EACH(step, steps) {                                                                             \
        uint left[bands * 4];                                                                       \
        EACH(band, bands) load_matrices(left + band * 4, from_band(a, band), WARP_ROW, step, true); \
        MULTIPLY_STEP(sums, bands, width, left, b)                                                  \
    }

#define MULTIPLY_HELD(NAME, sums, width, pairs, b, steps) \
    EACH(step, steps) MULTIPLY_STEP(sums, 1, width, (pairs + 4 * step), b)
#endif
