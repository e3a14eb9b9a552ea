// A matrix product on tensor cores. Factors flow through STAGES pairs of sheets, each DEPTH long in k, and each crew
// sums BANDS bands of the tile. With OVERLAP, one stage's products are still running while the next one's start.
//
// The host defines what the included files need, and RESULT, which stores LANES of `sum`.

#define BANDS (LEFT_SIDE / 64 / (GROUP / CREW))
#define SUMS (BANDS * RIGHT_SIDE / 2)
#define AHEAD (STAGES - 1 - OVERLAP)

// Past the end it still closes a group of copies, so that waits count evenly.
#define FETCH(stage, start)                           \
    if (start < end) {                                \
        LEFT_FETCH(LEFT, LEFT_SHEET(stage), start)    \
        RIGHT_FETCH(RIGHT, RIGHT_SHEET(stage), start) \
    }                                                 \
    END_COPIES

// The sums pass through local memory, so that results leave in whole words. Neither side meets a bank twice.
#define PITCH (RIGHT_SIDE + 8)
#define SUM_AT(row, column) ((local sum_t *)sheets + (row) * PITCH + ((column) ^ ((column) >> 3 & 4)))
#define SUM_BYTES (LEFT_SIDE * PITCH * 4)
#define ACROSS (64 / LANES)

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void core_product(BUFFERS, TABLE_ARGUMENT) {
    LOCAL_SHEETS(sheets, STAGES * STAGE_BYTES > SUM_BYTES ? STAGES * STAGE_BYTES : SUM_BYTES)
    uint id = get_local_id(0), first_band = own_crew() * BANDS;
    FIND_TILE(get_group_id(0))
    FIND_SIDES(LEFT, m)
    FIND_SIDES(RIGHT, n)

    _Pragma("unroll 1") for (uint stage = 0; stage < AHEAD; stage++) { FETCH(stage, begin + stage * DEPTH) }
    sum_t sums[SUMS];
    EACH(i, SUMS) sums[i] = 0;
    PIN(sums, SUMS)
    uint stage = 0, free_stage = AHEAD;
    _Pragma("unroll 1") for (index_t start = begin; start < end; start += DEPTH) {
        AWAIT_COPIES(AHEAD - 1)
        FETCH(free_stage, start + AHEAD * DEPTH)
        Sheet own_rows = from_band(LEFT_SHEET(stage), first_band);
        START_PRODUCTS
        MULTIPLY(MULTIPLY_TILE, sums, BANDS, RIGHT_SIDE, own_rows, RIGHT_SHEET(stage), 4, true)
        END_PRODUCTS
        AWAIT_PRODUCTS(OVERLAP)
        stage = stage + 1 < STAGES ? stage + 1 : 0;
        free_stage = free_stage + 1 < STAGES ? free_stage + 1 : 0;
    }
    AWAIT_PRODUCTS(0)
    PIN(sums, SUMS)

    barrier(CLK_LOCAL_MEM_FENCE);
    EACH(band, BANDS) EACH(pair, RIGHT_SIDE / 4) {
        sum_t *own = sums + band * RIGHT_SIDE / 2 + pair * 2;
        local sum_t *to = SUM_AT((first_band + band) * 64 + ROW_OF(pair * 2), COLUMN_OF(pair * 2));
        *(local uint2 *)to = (uint2)(as_uint(own[0]), as_uint(own[1]));
    }
#define TILE_ROW ((first_band + i / (RIGHT_SIDE / 2)) * 64 + ROW_OF(i))
#define TILE_COLUMN COLUMN_OF(i % (RIGHT_SIDE / 2))
    FIND_NANS(has_nan, sums, SUMS)
    RETAKE_NANS(has_nan, SUMS, TILE_ROW, TILE_COLUMN, SUM_AT(TILE_ROW, TILE_COLUMN))
    barrier(CLK_LOCAL_MEM_FENCE);
    _Pragma("unroll 1") for (uint column = id % ACROSS * LANES; column < RIGHT_sides; column += 64) {
        index_t column_at[OPERANDS];
        EACH_OPERAND column_at[o] = batch_at[o];
        advance(column_at, RIGHT_LOOPS, n + column);
        UNROLLED_RESULTS for (uint row = id / ACROSS; row < LEFT_sides; row += GROUP / ACROSS) {
            index_t at[OPERANDS];
            EACH_OPERAND at[o] = column_at[o];
            advance(at, LEFT_LOOPS, m + row);
            union { uint4 words[2]; sum_t items[8]; } own;
            if (LANES < 4) EACH(i, LANES) own.items[i] = *SUM_AT(row, column + i);
            else EACH(i, LANES / 4) own.words[i] = *(local uint4 *)SUM_AT(row, column + i * 4);
            sum_t *sum = own.items;
            RESULT
        }
    }
}
