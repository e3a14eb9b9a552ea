// A matrix product or a convolution on tensor cores, with a work-group for each tile. Its operands pass through a ring
// of STAGES stages in local memory, and each warp group sums BANDS bands of the tile. With OVERLAP, one stage's
// multiplications are still running while the next one's start.
//
// The host defines what the included files need, and for each factor F_FETCH, one of the three ways below, and
// F_FORMULA, which sets `from` and narrows `is_due`.

#define BANDS (LEFT_SIDE / 64 / (GROUP / WARP_GROUP))
#define SUMS (BANDS * RIGHT_SIDE / 2)
#define AHEAD (STAGES - 1 - OVERLAP)

#define SPOT(F)                                                                                            \
    uint row = id / 8 + fetch * (GROUP / 8) % ROWS(F), chunk = id % 8 + fetch * (GROUP / 8) / ROWS(F) * 8; \
    uint side = F##_ALONG_K ? row : chunk * F##_RUN, depth = F##_ALONG_K ? chunk * F##_RUN : row;

#define FIND_ITEM(F, start)    \
    FIND_FETCH(F, start)       \
    global const item_t *from; \
    F##_FORMULA

// Copies 16-byte vectors asynchronously.
#define WORDS(F, tile, start) EACH_FETCH(F) {                 \
        FIND_ITEM(F, start)                                   \
        copy_chunk(FETCHED_CHUNK(tile, fetch), from, is_due); \
    }

// The same, where a row's last vector may be incomplete.
#define CUT_WORDS(F, tile, start) EACH_FETCH(F) {                                                    \
        FIND_ITEM(F, start)                                                                          \
        uint items = min(F##_ALONG_K ? end - (start + depth) : F##_sides - side, (index_t)F##_RUN);  \
        copy_cut_chunk(FETCHED_CHUNK(tile, fetch), from, is_due ? items * (uint)sizeof(item_t) : 0); \
    }

// Loads single elements, where the layout rules out vectors.
#define ITEMS(F, tile, start) {                                                     \
        union { uint4 word; item_t items[F##_RUN]; } own[FETCHES(F)];               \
        EACH(i, F##_RUN) EACH_FETCH(F) {                                            \
            FIND_ITEM(F, start + i)                                                 \
            own[fetch].items[i] = is_due ? *from : 0;                               \
        }                                                                           \
        EACH_FETCH(F) *(local uint4 *)FETCHED_CHUNK(tile, fetch) = own[fetch].word; \
    }

// Past the end of k this still commits an empty group of copies, so that every wait can use the same count.
#define FETCH(stage, start)                          \
    if (start < end) {                               \
        LEFT_FETCH(LEFT, LEFT_TILE(stage), start)    \
        RIGHT_FETCH(RIGHT, RIGHT_TILE(stage), start) \
    }                                                \
    END_COPIES

// The sums pass through local memory, so that results are stored as vectors.
// The pitch and the XOR avoid bank conflicts.
#define PITCH (RIGHT_SIDE + 8)
#define SUM_AT(row, column) ((local sum_t *)shared + (row) * PITCH + ((column) ^ ((column) >> 3 & 4)))
#define SUM_BYTES (LEFT_SIDE * PITCH * 4)
#define FIND_RESULT(first_row, i) uint own_row = first_row + (i) * (GROUP / ACROSS), own_column = first_column;
#define TAKE_LOADED(o) Tile##o tile##o = loaded##o[result];

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void core_product(BUFFERS, TABLE_ARGUMENT) {
    MOVE_TO_BASES
    LOCAL_MEMORY(shared, STAGES * STAGE_BYTES > SUM_BYTES ? STAGES * STAGE_BYTES : SUM_BYTES)
    uint id = get_local_id(0), first_band = own_warp_group() * BANDS;
    FIND_TILE(get_group_id(0))
    FIND_SIDES(LEFT, m)
    FIND_SIDES(RIGHT, n)

    _Pragma("unroll 1") for (uint stage = 0; stage < AHEAD; stage++) { FETCH(stage, begin + stage * DEPTH) }
    PREFETCH_EPILOGUE(GROUP)
    sum_t sums[SUMS];
    EACH(i, SUMS) sums[i] = 0;
    PIN(sums, SUMS)
    uint stage = 0, free_stage = AHEAD;
    _Pragma("unroll 1") for (index_t start = begin; start < end; start += DEPTH) {
        AWAIT_COPIES(AHEAD - 1)
        FETCH(free_stage, start + AHEAD * DEPTH)
        SharedTile own_rows = from_band(LEFT_TILE(stage), first_band);
        START_PRODUCTS
        MULTIPLY(MULTIPLY_TILE, sums, BANDS, RIGHT_SIDE, own_rows, RIGHT_TILE(stage), 4, true)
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
#ifdef TERM
    bool has_nan = false;
    EACH(i, SUMS / 2) has_nan |= isunordered(sums[2 * i], sums[2 * i + 1]);
    _Pragma("unroll 1") for (uint i = 0; has_nan && i < SUMS; i++) {
        uint row = (first_band + i / (RIGHT_SIDE / 2)) * 64 + ROW_OF(i), column = COLUMN_OF(i % (RIGHT_SIDE / 2));
        if (row >= LEFT_sides || column >= RIGHT_sides || !isnan(*SUM_AT(row, column))) continue;
        index_t result_at[OPERANDS];
        EACH_OPERAND result_at[o] = batch_at[o];
        advance(result_at, LEFT_LOOPS, m + row);
        advance(result_at, RIGHT_LOOPS, n + column);
        SUM_WITHOUT_PADDING(total, result_at)
        *SUM_AT(row, column) = total;
    }
#endif
    barrier(CLK_LOCAL_MEM_FENCE);
    _Pragma("unroll 1")
    for (uint first_column = id % ACROSS * LANES; first_column < RIGHT_sides; first_column += 64) {
        uint rows_at_once = RESULTS_AT_ONCE * (GROUP / ACROSS);
        _Pragma("unroll 1") for (uint first_row = id / ACROSS; first_row < LEFT_sides; first_row += rows_at_once) {
            EACH_EPILOGUE_OPERAND(DECLARE_TILES)
            LOAD_BATCH(FIND_RESULT, first_row)
            FINISH_BATCH(FIND_RESULT, first_row, TAKE_LOADED)
        }
    }
}
