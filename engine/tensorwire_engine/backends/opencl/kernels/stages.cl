// What the two products on tensor cores share. A stage is one sheet of each operand, DEPTH long in k.
// The host defines item_t, an element's bits; EACH_EPILOGUE_OPERAND, and EACH_EPILOGUE_MATRIX for those with an element
// for each result; RESULT, which stores LANES of `sum` given their tiles; and RESULTS_AT_ONCE.

#define STAGE_BYTES ((LEFT_SIDE + RIGHT_SIDE) * 128)
#define ROWS(F) (F##_ALONG_K ? F##_SIDE : DEPTH)
#define LEFT_SHEET(stage) ((Sheet){sheets + (stage) * STAGE_BYTES, ROWS(LEFT), !LEFT_ALONG_K})
#define RIGHT_SHEET(stage) ((Sheet){sheets + (stage) * STAGE_BYTES + LEFT_SIDE * 128, ROWS(RIGHT), !RIGHT_ALONG_K})

// Asks the L2 cache for the tile of each matrix that the epilogue will read. `count` work-items share the rows.
#define PREFETCH(o)                                                                                        \
    _Pragma("unroll 1") for (uint column = 0; column < RIGHT_sides; column += 128 / sizeof(*buffer##o)) \
        prefetch_line(buffer##o + (at[o] + column));
#define PREFETCH_EPILOGUE(count)                                           \
    _Pragma("unroll 1") for (uint row = id; row < LEFT_sides; row += count) { \
        index_t at[OPERANDS];                                              \
        EACH_OPERAND at[o] = batch_at[o];                                  \
        advance(at, LEFT_LOOPS, m + row);                                  \
        advance(at, RIGHT_LOOPS, n);                                       \
        EACH_EPILOGUE_MATRIX(PREFETCH)                                     \
    }

// The epilogue for `count` vectors of results. All their loads start before the first is needed, so they wait for
// memory once. FIND(i) sets `at`, and the `row` and `column` of SUM_AT; past the tile's edge it repeats the last result.
#define DECLARE_EARLY(o) Tile##o early##o[RESULTS_AT_ONCE];
#define LOAD_EARLY(o) { LOAD(o) early##o[result] = tile##o; }
#define TAKE_EARLY(o) Tile##o tile##o = early##o[result];
#define FINISH_RESULTS(count, FIND) {                                                        \
        EACH_EPILOGUE_OPERAND(DECLARE_EARLY)                                                 \
        EACH(result, count) { FIND(result) EACH_EPILOGUE_OPERAND(LOAD_EARLY) }               \
        EACH(result, count) {                                                                \
            FIND(result)                                                                     \
            union { uint4 words[2]; sum_t items[8]; } own;                                   \
            if (LANES < 4) EACH(i, LANES) own.items[i] = *SUM_AT(row, column + i);           \
            else EACH(i, LANES / 4) own.words[i] = *(local uint4 *)SUM_AT(row, column + i * 4); \
            sum_t *sum = own.items;                                                          \
            EACH_EPILOGUE_OPERAND(TAKE_EARLY)                                                \
            RESULT                                                                           \
        }                                                                                    \
    }
#define ACROSS (64 / LANES)
