// A matrix product on Hopper, with one work-group on each compute unit, which takes tile after tile.
//
// Its three warp groups have roles. The producer has the copy engine fetch operands into a ring of STAGES
// stages. The two consumers take whole tiles in turn, so that one runs its epilogue while the other keeps the tensor
// cores busy. Barriers in local memory say that a stage is full, that it is empty, and whose turn it is.
//
// The host defines what the included files need, and for each factor F_ADDRESS.

#define BANDS (LEFT_SIDE / 64)
#define SUMS (BANDS * RIGHT_SIDE / 2)
#define PRODUCER 2
#define WARPS 4

// A warp passes its sums through local memory, a panel of 16 rows by 64 columns at a time, so that results leave as
// vectors. The XORs keep both the writes and the reads free of bank conflicts.
#define PANEL_BYTES (16 * 64 * 4)
#define SWIZZLED(row, column) ((row) * 64 + ((column) ^ (row) % 4 * 8 ^ ((column) >> 3 & 4)))
#define SUM_AT(row, column) (panel + SWIZZLED((row) % 16, (column) % 64))
#define PANEL_BATCHES (16 * ACROSS / 32 / RESULTS_AT_ONCE)
#define BATCHES (SUMS / 32 * PANEL_BATCHES)
#define FIRST_ROW(batch) ((batch) / PANEL_BATCHES / (RIGHT_SIDE / 64) * 64 + WARP_ROW)
#define FIRST_COLUMN(batch) ((batch) / PANEL_BATCHES % (RIGHT_SIDE / 64) * 64)
#define FIND_RESULT(batch, i)                                                      \
    uint place = ((batch) % PANEL_BATCHES * RESULTS_AT_ONCE + (i)) * 32 + id % 32; \
    uint own_row = FIRST_ROW(batch) + place / ACROSS, own_column = FIRST_COLUMN(batch) + place % ACROSS * LANES;

// The operands of one batch are loaded while the batch before it is finished.
#define KEEP_TILES(o) Tile##o kept##o[RESULTS_AT_ONCE]; EACH(i, RESULTS_AT_ONCE) kept##o[i] = loaded##o[i];
#define TAKE_KEPT(o) Tile##o tile##o = kept##o[result];

#define PANELS_START (STAGES * STAGE_BYTES)
#define BARRIERS_START (PANELS_START + 2 * WARPS * PANEL_BYTES)
#define BARRIER(i) (ADDRESS(shared) + BARRIERS_START + 8 * (i))
#define FULL(stage) BARRIER(stage)
#define EMPTY(stage) BARRIER(STAGES + (stage))
#define TURN(warp_group) BARRIER(2 * STAGES + (warp_group))
#define BARRIERS (2 * STAGES + 2)
#define NEXT_STAGE if (++stage == STAGES) stage = 0, parity ^= 1;

INLINE void arrive(uint barrier) { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(barrier) : "memory"); }

// Returns when the barrier's phase of this parity has ended. A new barrier counts as having ended one of parity 1.
INLINE void await(uint barrier, uint parity) {
    for (uint has_ended = 0; !has_ended;)
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(has_ended) : "r"(barrier), "r"(parity) : "memory");
}

// Arrives, and makes the barrier also wait for copies of so many bytes.
INLINE void expect_bytes(uint barrier, uint bytes) {
    asm volatile("//sm_90a mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
}

INLINE void acquire_map(global const uchar *map) {
    asm volatile("//sm_90a fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" :: "l"(map) : "memory");
}

// Starts to copy a box of the matrix at `from`. Its distance from the map is two of the coordinates: see tensor_map.cl.
INLINE void copy_box(local uchar *to, global const uchar *map, ulong from, uint byte, uint row, uint barrier) {
    ulong distance = from - (ulong)map;
    asm volatile("//sm_90a cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4, %5}], [%6];"
                 :: "r"(ADDRESS(to)), "l"(map), "r"(byte), "r"(row), "r"((uint)(distance >> 4) & 0x3FFFFFFF),
                    "r"((uint)(distance >> 34)), "r"(barrier) : "memory");
}

// A shared tile along k is one box, and a transposed one has a box for each panel.
#define FETCH(F, first) EACH(panel, F##_ALONG_K ? 1 : F##_SIDE / 64)                   \
    copy_box(F##_TILE(stage).start + panel * DEPTH * 128, F##_map, (ulong)F##_ADDRESS, \
             (F##_ALONG_K ? start : first + panel * 64) * sizeof(item_t), F##_ALONG_K ? first : start, FULL(stage));

INLINE void sync_warp(void) { asm volatile("bar.warp.sync -1;" ::: "memory"); }

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void persistent_product(BUFFERS, global const uchar *LEFT_map, global const uchar *RIGHT_map, TABLE_ARGUMENT) {
    MOVE_TO_BASES
    LOCAL_MEMORY(shared, BARRIERS_START + BARRIERS * 8)
    uint id = get_local_id(0) % WARP_GROUP, warp_group = own_warp_group(), steps = table->part_length / DEPTH;
    if (get_local_id(0) < BARRIERS) {
        uint arrivals = id < STAGES ? 1 : WARPS;
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(BARRIER(id)), "r"(arrivals) : "memory");
        HOPPER("fence.proxy.async.shared::cta;")
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    // Every work-item starts with 168 registers, and the producer hands most of its own to the consumers.
    if (warp_group == PRODUCER) {
        HOPPER("setmaxnreg.dec.sync.aligned.u32 40;")
        if (id > 0) return;
        acquire_map(LEFT_map);
        acquire_map(RIGHT_map);
        uint stage = 0, parity = 1;
        _Pragma("unroll 1")
        for (index_t number = get_group_id(0); number < table->all_tiles; number += get_num_groups(0)) {
            FIND_TILE(number)
            index_t *at = batch_at;
            // A last part that is shorter than the others is filled up with zeros.
            _Pragma("unroll 1") for (uint start = begin; start < begin + table->part_length; start += DEPTH) {
                await(EMPTY(stage), parity);
                expect_bytes(FULL(stage), STAGE_BYTES);
                FETCH(LEFT, m)
                FETCH(RIGHT, n)
                NEXT_STAGE
            }
        }
    } else {
        HOPPER("setmaxnreg.inc.sync.aligned.u32 232;")
        local sum_t *panel = (local sum_t *)(shared + PANELS_START + get_local_id(0) / 32 * PANEL_BYTES);
        uint first_pair = ADDRESS(SUM_AT(ROW_OF(0), COLUMN_OF(0)));
        bool leads_warp = id % 32 == 0;
        sum_t sums[SUMS];
        EACH(i, SUMS) sums[i] = 0;
        _Pragma("unroll 1") for (uint nth = warp_group;; nth += 2) {
            index_t number = get_group_id(0) + nth * (index_t)get_num_groups(0);
            if (number >= table->all_tiles) break;
            uint stage = nth * steps % STAGES, parity = nth * steps / STAGES & 1, stage_before = 0;
            FIND_TILE(number)
            PREFETCH_EPILOGUE(WARP_GROUP)
            EACH_EPILOGUE_OPERAND(DECLARE_TILES)
            LOAD_BATCH(FIND_RESULT, 0)
            await(TURN(warp_group), (nth / 2 & 1) ^ !warp_group);
            PIN(sums, SUMS)
            _Pragma("unroll 1") for (uint done = 0; done < steps; done++) {
                await(FULL(stage), parity);
                START_PRODUCTS
                MULTIPLY(MULTIPLY_TILE, sums, BANDS, RIGHT_SIDE, LEFT_TILE(stage), RIGHT_TILE(stage), 4, done)
                END_PRODUCTS
                AWAIT_PRODUCTS(1)
                if (done && leads_warp) arrive(EMPTY(stage_before));
                stage_before = stage;
                NEXT_STAGE
            }
            if (leads_warp) arrive(TURN(!warp_group));
            AWAIT_PRODUCTS(0)
            PIN(sums, SUMS)
            if (leads_warp) arrive(EMPTY(stage_before));

            _Pragma("unroll 1") for (uint batch = 0; batch < BATCHES; batch++) {
                EACH_EPILOGUE_OPERAND(KEEP_TILES)
                LOAD_BATCH(FIND_RESULT, min(batch + 1, BATCHES - 1u))
                if (FIRST_ROW(batch) >= LEFT_sides || FIRST_COLUMN(batch) >= RIGHT_sides) continue;
                sync_warp();
                // Given `==`, the compiler would index `sums` by `batch`, and so move them out of the registers.
                EACH(own, SUMS / 32) if (batch % PANEL_BATCHES == 0 && 1u << batch / PANEL_BATCHES & 1u << own)
                     EACH(pair, 16) {
                    sum_t *two = sums + own * 32 + pair * 2;
                    uint to = (first_pair ^ SWIZZLED(0, pair / 2 * 8) * 4) + pair % 2 * 8 * 64 * 4;
                    asm volatile("st.shared.v2.b32 [%0], {%1, %2};"
                                 :: "r"(to), "r"(as_uint(two[0])), "r"(as_uint(two[1])) : "memory");
                }
                sync_warp();
                FINISH_BATCH(FIND_RESULT, batch, TAKE_KEPT)
            }
        }
    }
}
