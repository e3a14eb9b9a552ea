// A matrix product on Hopper, with one work-group on each compute unit, which takes tile after tile.
//
// Its three crews (warp groups) have roles. The producer fetches operands into a ring of STAGES stages. The two
// consumers take whole tiles in turn, so that one runs its epilogue while the other keeps the tensor cores busy.
// Barriers in local memory say that a stage is full, that it is empty, and whose turn it is.
//
// The host defines what core_product.cl needs.

#define BANDS (LEFT_SIDE / 64)
#define SUMS (BANDS * RIGHT_SIDE / 2)
#define PRODUCER 2
#define WARPS_OF_A_CREW 4

// Every work-item starts with 168 registers, and the producer hands some of its own to the consumers.
#if SUMS > 128
#define PRODUCER_REGISTERS "56"
#define CONSUMER_REGISTERS "224"
#else
#define PRODUCER_REGISTERS "88"
#define CONSUMER_REGISTERS "208"
#endif

// A warp passes its 16 rows of sums through local memory, 64 columns at a time, so that results leave as vectors.
// The XORs keep both the writes and the reads free of bank conflicts.
#define PANEL_BYTES (16 * 64 * 4)
#define SUM_AT(row, column) (panel + (row) * 64 + ((column) ^ (row) % 4 * 8 ^ ((column) >> 3 & 4)))
#define PANEL_ROW(i) (ROW_OF(i) - WARP_ROW)
#define ACROSS (64 / LANES)

#define PANELS_START (STAGES * STAGE_BYTES)
#define BARRIERS_START (PANELS_START + 2 * WARPS_OF_A_CREW * PANEL_BYTES)
#define BARRIER(i) (ADDRESS(sheets) + BARRIERS_START + 8 * (i))
#define FULL(stage) BARRIER(stage)
#define EMPTY(stage) BARRIER(STAGES + (stage))
#define TURN(crew) BARRIER(2 * STAGES + (crew))
#define BARRIERS (2 * STAGES + 2)
#define NEXT_STAGE if (++stage == STAGES) stage = 0, parity ^= 1;

INLINE void arrive(uint barrier) { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(barrier) : "memory"); }

// Arrives once this work-item's asynchronous copies have landed.
INLINE void arrive_after_copies(uint barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(barrier) : "memory");
}

// Returns when the barrier's phase of this parity has ended. A new barrier counts as having ended one of parity 1.
INLINE void await(uint barrier, uint parity) {
    for (uint tries = 0, has_ended = 0; !has_ended; tries++) {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(has_ended) : "r"(barrier), "r"(parity) : "memory");
        if (tries > 1 << 20) asm volatile("trap;");
    }
}

INLINE void sync_warp(void) { asm volatile("bar.warp.sync -1;" ::: "memory"); }

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void persistent_product(BUFFERS, TABLE_ARGUMENT) {
    LOCAL_SHEETS(sheets, BARRIERS_START + BARRIERS * 8)
    uint id = get_local_id(0) % CREW, crew = own_crew(), steps = table->part_length / DEPTH;
    if (get_local_id(0) < BARRIERS) {
        uint arrivals = id < STAGES ? CREW : WARPS_OF_A_CREW;
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(BARRIER(id)), "r"(arrivals) : "memory");
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    if (crew == PRODUCER) {
        HOPPER("setmaxnreg.dec.sync.aligned.u32 " PRODUCER_REGISTERS ";")
        uint stage = 0, parity = 1;
        _Pragma("unroll 1") for (index_t number = get_group_id(0); number < table->all_tiles; number += get_num_groups(0)) {
            FIND_TILE(number)
            FIND_SIDES(LEFT, m)
            FIND_SIDES(RIGHT, n)
            // A last part that is shorter than the others is filled up with zeros.
            _Pragma("unroll 1") for (index_t start = begin; start < begin + table->part_length; start += DEPTH) {
                await(EMPTY(stage), parity);
                LEFT_FETCH(LEFT, LEFT_SHEET(stage), start)
                RIGHT_FETCH(RIGHT, RIGHT_SHEET(stage), start)
                arrive_after_copies(FULL(stage));
                NEXT_STAGE
            }
        }
        asm volatile("cp.async.wait_all;" ::: "memory");
    } else {
        HOPPER("setmaxnreg.inc.sync.aligned.u32 " CONSUMER_REGISTERS ";")
        local sum_t *panel = (local sum_t *)(sheets + PANELS_START + get_local_id(0) / 32 * PANEL_BYTES);
        bool leads_warp = id % 32 == 0;
        sum_t sums[SUMS];
        EACH(i, SUMS) sums[i] = 0;
        _Pragma("unroll 1") for (uint nth = crew;; nth += 2) {
            index_t number = get_group_id(0) + nth * (index_t)get_num_groups(0);
            if (number >= table->all_tiles) break;
            uint stage = nth * steps % STAGES, parity = nth * steps / STAGES & 1, stage_before = 0;
            await(TURN(crew), (nth / 2 & 1) ^ !crew);
            PIN(sums, SUMS)
            _Pragma("unroll 1") for (uint done = 0; done < steps; done++) {
                await(FULL(stage), parity);
#ifndef NO_FENCE
                HOPPER("fence.proxy.async.shared::cta;")
#endif
                START_PRODUCTS
                MULTIPLY(MULTIPLY_TILE, sums, BANDS, RIGHT_SIDE, LEFT_SHEET(stage), RIGHT_SHEET(stage), 4, done)
                END_PRODUCTS
                AWAIT_PRODUCTS(1)
                if (done && leads_warp) arrive(EMPTY(stage_before));
                stage_before = stage;
                NEXT_STAGE
            }
            if (leads_warp) arrive(TURN(!crew));
            AWAIT_PRODUCTS(0)
            PIN(sums, SUMS)
            if (leads_warp) arrive(EMPTY(stage_before));

            FIND_TILE(number)
            FIND_NANS(has_nan, sums, SUMS)
            _Pragma("unroll 1") for (uint piece = 0; piece < SUMS / 32; piece++) {
                uint first_row = piece / (RIGHT_SIDE / 64) * 64 + WARP_ROW, first_column = piece % (RIGHT_SIDE / 64) * 64;
                if (first_row >= LEFT_sides || first_column >= RIGHT_sides) continue;
                sync_warp();
                // Given `own == piece`, the compiler would index `sums` by `piece`, and so move them out of registers.
                EACH(own, SUMS / 32) if (1u << piece & 1u << own) EACH(pair, 16) {
                    sum_t *two = sums + own * 32 + pair * 2;
                    local sum_t *to = SUM_AT(PANEL_ROW(pair * 2), COLUMN_OF(pair * 2));
                    asm volatile("st.shared.v2.b32 [%0], {%1, %2};"
                                 :: "r"(ADDRESS(to)), "r"(as_uint(two[0])), "r"(as_uint(two[1])) : "memory");
                }
                RETAKE_NANS(has_nan, 32, first_row + PANEL_ROW(i), first_column + COLUMN_OF(i),
                            SUM_AT(PANEL_ROW(i), COLUMN_OF(i)))
                sync_warp();
                // Past the tile's edge, a lane repeats the last result. Without branches, the loads can all start early.
                UNROLLED_RESULTS for (uint item = 0; item < 16 * ACROSS; item += 32) {
                    uint row = min((item + id % 32) / ACROSS, LEFT_sides - first_row - 1);
                    uint column = min((item + id % 32) % ACROSS * LANES, RIGHT_sides - first_column - LANES);
                    index_t at[OPERANDS];
                    EACH_OPERAND at[o] = batch_at[o];
                    advance(at, RIGHT_LOOPS, n + first_column + column);
                    advance(at, LEFT_LOOPS, m + first_row + row);
                    union { uint4 words[2]; sum_t items[8]; } own;
                    if (LANES < 4) EACH(i, LANES) own.items[i] = *SUM_AT(row, column + i);
                    else EACH(i, LANES / 4) own.words[i] = *(local uint4 *)SUM_AT(row, column + i * 4);
                    sum_t *sum = own.items;
                    RESULT
                }
            }
        }
    }
}
