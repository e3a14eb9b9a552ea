// What the two products on tensor cores share. A stage is one shared tile of each operand, DEPTH long in k.
//
// The host defines:
//   item_t                  an unsigned type of an element's size
//   EACH_EPILOGUE_OPERAND   the operands that the epilogue loads
//   EACH_EPILOGUE_MATRIX    those of them that have an element for each result
//   RESULT                  the epilogue: it stores LANES of `sum`, given those operands' tiles
//   RESULTS_AT_ONCE         how many such vectors are in flight
//   ALONG_M, ALONG_N        a bit for each operand that has a stride along that side

#define STAGE_BYTES ((LEFT_SIDE + RIGHT_SIDE) * 128)
#define ROWS(F) (F##_ALONG_K ? F##_SIDE : DEPTH)
#define LEFT_TILE(stage) ((SharedTile){shared + (stage) * STAGE_BYTES, ROWS(LEFT), !LEFT_ALONG_K})
#define RIGHT_TILE(stage) ((SharedTile){shared + (stage) * STAGE_BYTES + LEFT_SIDE * 128, ROWS(RIGHT), !RIGHT_ALONG_K})

// Asks the L2 cache for the tile of each matrix that the epilogue will read. `count` work-items share the rows.
#define PREFETCH(o)                                                                                     \
    _Pragma("unroll 1") for (uint column = 0; column < RIGHT_sides; column += 128 / sizeof(*buffer##o)) \
        prefetch_line(POINTER(o, at[o] + column));
#define PREFETCH_EPILOGUE(count)                                              \
    _Pragma("unroll 1") for (uint row = id; row < LEFT_sides; row += count) { \
        index_t at[OPERANDS];                                                 \
        EACH_OPERAND at[o] = batch_at[o];                                     \
        advance(at, LEFT_LOOPS, m + row);                                     \
        advance(at, RIGHT_LOOPS, n);                                          \
        EACH_EPILOGUE_MATRIX(PREFETCH)                                        \
    }

// Knowing which operands stand still, the compiler loads a bias once for many rows.
#define ADVANCE_ALONG(at, along, SIDE, index) {                        \
        index_t moves[OPERANDS];                                       \
        EACH_OPERAND moves[o] = 0;                                     \
        advance(moves, SIDE##_LOOPS, index);                           \
        EACH_OPERAND if (o >= 64 || along >> o & 1) at[o] += moves[o]; \
    }

// The epilogue takes a batch of RESULTS_AT_ONCE vectors, whose loads all start before the first is needed.
// FIND(batch, i) sets a vector's `own_row` and `own_column` in the tile. Past the tile's edge, a work-item repeats the
// last result: a branch would keep the compiler from interleaving the vectors' arithmetic.
#define FIND_OPERANDS(FIND, batch)                                                          \
    FIND(batch, result)                                                                     \
    uint row = min(own_row, LEFT_sides - 1), column = min(own_column, RIGHT_sides - LANES); \
    index_t at[OPERANDS];                                                                   \
    EACH_OPERAND at[o] = batch_at[o];                                                       \
    ADVANCE_ALONG(at, ALONG_N, RIGHT, n + column)                                           \
    ADVANCE_ALONG(at, ALONG_M, LEFT, m + row)
#define DECLARE_TILES(o) Tile##o loaded##o[RESULTS_AT_ONCE];
#define LOAD_TILE(o) { LOAD(o) loaded##o[result] = tile##o; }
#define LOAD_BATCH(FIND, batch) \
    EACH(result, RESULTS_AT_ONCE) { FIND_OPERANDS(FIND, batch) EACH_EPILOGUE_OPERAND(LOAD_TILE) }
#define FINISH_BATCH(FIND, batch, TAKE_TILE) EACH(result, RESULTS_AT_ONCE) {                \
        FIND_OPERANDS(FIND, batch)                                                          \
        union { uint4 words[2]; sum_t items[8]; } own;                                      \
        if (LANES < 4) EACH(i, LANES) own.items[i] = *SUM_AT(row, column + i);              \
        else EACH(i, LANES / 4) own.words[i] = *(local uint4 *)SUM_AT(row, column + i * 4); \
        sum_t *sum = own.items;                                                             \
        EACH_EPILOGUE_OPERAND(TAKE_TILE)                                                    \
        RESULT                                                                              \
    }
#define ACROSS (64 / LANES)  // vectors in a row of 64 columns
