// What the tensor cores' two products share. A stage is one sheet of each, DEPTH long in k.
//
// The host defines item_t, an element's bits, and for each operand F, F_FETCH, one of the three ways below, and
// F_FORMULA, which sets `from` and narrows `is_due`. FETCHERS work-items, numbered by `id`, share the work.

#define STAGE_BYTES ((LEFT_SIDE + RIGHT_SIDE) * 128)
#define ROWS(F) (F##_ALONG_K ? F##_SIDE : DEPTH)
#define LEFT_SHEET(stage) ((Sheet){sheets + (stage) * STAGE_BYTES, ROWS(LEFT), !LEFT_ALONG_K})
#define RIGHT_SHEET(stage) ((Sheet){sheets + (stage) * STAGE_BYTES + LEFT_SIDE * 128, ROWS(RIGHT), !RIGHT_ALONG_K})

#define SPOT(F)                                                                                            \
    uint row = id / 8 + fetch * (FETCHERS / 8) % ROWS(F), chunk = id % 8 + fetch * (FETCHERS / 8) / ROWS(F) * 8; \
    uint side = F##_ALONG_K ? row : chunk * F##_RUN, depth = F##_ALONG_K ? chunk * F##_RUN : row;

#define FIND_ITEM(F, start)    \
    FIND_FETCH(F, start)       \
    global const item_t *from; \
    F##_FORMULA

#define WORDS(F, sheet, start) EACH_FETCH(F) {                 \
        FIND_ITEM(F, start)                                    \
        copy_chunk(FETCHED_CHUNK(sheet, fetch), from, is_due); \
    }

#define CUT_WORDS(F, sheet, start) EACH_FETCH(F) {                                                    \
        FIND_ITEM(F, start)                                                                           \
        uint items = min(F##_ALONG_K ? end - (start + depth) : F##_sides - side, (index_t)F##_RUN);   \
        copy_cut_chunk(FETCHED_CHUNK(sheet, fetch), from, is_due ? items * (uint)sizeof(item_t) : 0); \
    }

#define ITEMS(F, sheet, start) {                                                     \
        union { uint4 word; item_t items[F##_RUN]; } own[FETCHES(F)];                \
        EACH(i, F##_RUN) EACH_FETCH(F) {                                             \
            FIND_ITEM(F, start + i)                                                  \
            own[fetch].items[i] = is_due ? *from : 0;                                \
        }                                                                            \
        EACH_FETCH(F) *(local uint4 *)FETCHED_CHUNK(sheet, fetch) = own[fetch].word; \
    }

// Takes a convolution's NaN sums again (see SUM_WITHOUT_PADDING), once they are in local memory. ROW, COLUMN and
// PLACE are those of the work-item's i-th sum.
#ifdef TERM
#define RETAKE_NANS(has_nan, count, ROW, COLUMN, PLACE)                                  \
    _Pragma("unroll 1") for (uint i = 0; has_nan && i < count; i++) {                    \
        if (ROW >= LEFT_sides || COLUMN >= RIGHT_sides || !isnan(*PLACE)) continue;      \
        index_t result_at[OPERANDS];                                                     \
        EACH_OPERAND result_at[o] = batch_at[o];                                         \
        advance(result_at, LEFT_LOOPS, m + ROW);                                         \
        advance(result_at, RIGHT_LOOPS, n + COLUMN);                                     \
        SUM_WITHOUT_PADDING(total, result_at)                                            \
        *PLACE = total;                                                                  \
    }
#define FIND_NANS(has_nan, sums, count) \
    bool has_nan = false;               \
    EACH(i, count / 2) has_nan |= isunordered(sums[2 * i], sums[2 * i + 1]);
#else
#define RETAKE_NANS(has_nan, count, ROW, COLUMN, PLACE)
#define FIND_NANS(has_nan, sums, count)
#endif
