// What the product kernels share: which tile a work-group has, and where its factors lie.
// A convolution is a product with a window for one factor.
//
// For each factor F, LEFT or RIGHT, the host defines F_SIDE, the tile's size along m or n; F_ALONG_K, whether it is
// fetched along k; and F_RUN, the elements of one fetch. The kernel defines SPOT(F), which sets the `side` and `depth`
// of this work-item's `fetch`. SIZES: m, n, k, part_length, m_tiles, n_tiles, batches, all_tiles,
// batch_rank. The loops over m, n, k and the batch come in that order; the host defines their ranks.

#define LEFT_LOOPS table->loops, M_RANK
#define RIGHT_LOOPS table->loops + M_RANK, N_RANK
#define K_LOOPS table->loops + M_RANK + N_RANK, K_RANK
#define BATCH_LOOPS table->loops + M_RANK + N_RANK + K_RANK, BATCH_RANK

#define FETCHES(F) (F##_SIDE * DEPTH / F##_RUN / GROUP)
#define EACH_FETCH(F) UNROLLED for (int fetch = 0; fetch < FETCHES(F); fetch++)

// Work-groups go down a band of this many rows of tiles before they move right, so that neighbours in time share both
// factors in the cache.
#define BAND 8

#define FIND_TILE(number)                                                                                          \
    index_t tiles = table->m_tiles * table->n_tiles, matrix = (index_t)(number) / tiles;                           \
    index_t own_tile = (index_t)(number) - matrix * tiles, part = matrix / table->batches;                         \
    index_t band = own_tile / (BAND * table->n_tiles) * BAND, in_band = own_tile - band * table->n_tiles;          \
    index_t height = min(table->m_tiles - band, (index_t)BAND);                                                    \
    index_t m = (band + in_band % height) * LEFT_SIDE, n = in_band / height * RIGHT_SIDE;                          \
    uint LEFT_sides = min(table->m - m, (index_t)LEFT_SIDE), RIGHT_sides = min(table->n - n, (index_t)RIGHT_SIDE); \
    index_t begin = min(part * table->part_length, table->k), end = min(begin + table->part_length, table->k);     \
    index_t batch_at[OPERANDS];                                                                                    \
    EACH_OPERAND batch_at[o] = table->starts[o] + part * table->part_strides[o];                                   \
    advance(batch_at, BATCH_LOOPS, matrix - part * table->batches);

// A work-item fetches from the same rows or columns at every step of k, so it finds their offsets once.
#define FIND_SIDES(F, first)                             \
    index_t F##_at[FETCHES(F)][OPERANDS];                \
    EACH_FETCH(F) {                                      \
        SPOT(F)                                          \
        EACH_OPERAND F##_at[fetch][o] = batch_at[o];     \
        advance(F##_at[fetch], F##_LOOPS, first + side); \
    }

// The offset along k is computed from 0, so that fetches of the same depth share that arithmetic.
#define FIND_FETCH(F, start)                \
    SPOT(F)                                 \
    index_t at[OPERANDS];                   \
    EACH_OPERAND at[o] = 0;                 \
    advance(at, K_LOOPS, start + depth);    \
    EACH_OPERAND at[o] += F##_at[fetch][o]; \
    bool is_due = (side < F##_sides) & (start + depth < end);

// A window's padding is fetched as zeros, and 0 * infinity is NaN. So where the host defines TERM and IS_TERM_INSIDE, a
// sum that is NaN is taken again, a term at a time, without the padding. `from` has the offsets of that result.
#define SUM_WITHOUT_PADDING(total, from)                                                  \
    real total = 0;                                                                       \
    _Pragma("unroll 1") for (index_t step = begin; step < end && !isnan(total); step++) { \
        index_t at[OPERANDS];                                                             \
        EACH_OPERAND at[o] = from[o];                                                     \
        advance(at, K_LOOPS, step);                                                       \
        if (IS_TERM_INSIDE) total += TERM;                                                \
    }
