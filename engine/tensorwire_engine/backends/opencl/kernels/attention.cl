// Attention on tensor cores: scores never leave the registers. A work-group keeps OWN rows of one head in local
// memory, a band for each warp group, and the other side streams past them, STREAMED rows at a time.
//
//   KERNEL          own             streamed        writes
//   FORWARD         query           key, value      dst, workspace
//   QUERY_GRADIENT  query, diff_dst key, value      diff_query
//   KEY_GRADIENTS   key, value      query, diff_dst diff_key, diff_value
//
// Backward takes two kernels, each with its own scores, so that no result has two writers and sums repeat bit for bit.
// An operand's line stride follows the queries, and its lane stride the keys. The host defines the operands' numbers;
// WIDTH, to which rows are padded; CAUSAL; ALONG_QUERIES and ALONG_KEYS, a bit for each operand that moves with them;
// with a mask, SCORE; and with DROPOUT, SEED, COUNTER, THRESHOLD and GAIN. Those five set the variable of their
// name. SIZES: queries, keys, key_width, value_width, blocks, group, scale.

#define FORWARD 0
#define QUERY_GRADIENT 1
#define KEY_GRADIENTS 2
#define BY_KEY (KERNEL == KEY_GRADIENTS)

#define OWN (GROUP / WARP_GROUP * 64)
#define OWN_TILES (KERNEL == FORWARD ? 1 : 2)
#define STREAMED_BYTES (STREAMED * WIDTH * 2)
#define STREAMED_START (OWN_TILES * OWN * WIDTH * 2)
#define ROW_TERMS_START (STREAMED_START + 4 * STREAMED_BYTES)
#define OWN_TILE(i) ((SharedTile){shared + (i) * OWN * WIDTH * 2, OWN, false})
#define STREAMED_TILE(stage, i, transposed) \
    ((SharedTile){shared + STREAMED_START + ((stage) * 2 + (i)) * STREAMED_BYTES, STREAMED, transposed})
#define STAGED_ROW_TERMS(stage) ((local float4 *)(shared + ROW_TERMS_START) + (stage) * STREAMED)

#define SCORES (STREAMED / 2)
#define HALF_OF(i) ((i) / 2 % 2)  // which of a work-item's two rows
#define LOG2_E 1.44269504f
#define ROW_AT(o, index) POINTER(o, head_at[o] + (index) * (table->line_strides[o] + table->lane_strides[o]))

#define FETCH(tile, rows, o, first, count, width) EACH(panel, WIDTH / 64) EACH(fetch, rows * 8 / GROUP) { \
        uint row = id / 8 + fetch * (GROUP / 8), chunk = panel * 8 + id % 8;                              \
        bool is_inside = (first + row < count) & (chunk * 8 < table->width);                              \
        local uchar *to = FETCHED_CHUNK(tile, panel * rows * 8 / GROUP + fetch);                          \
        copy_chunk(to, ROW_AT(o, first + row) + chunk * 8, is_inside);                                    \
    }

#if BY_KEY
#define FETCH_STREAMED(stage, first)                                                              \
    FETCH(STREAMED_TILE(stage, 0, false), STREAMED, QUERY, first, table->queries, key_width)      \
    FETCH(STREAMED_TILE(stage, 1, false), STREAMED, DIFF_DST, first, table->queries, value_width) \
    if (id < STREAMED)                                                                            \
        copy_chunk((local uchar *)(STAGED_ROW_TERMS(stage) + id), ROW_AT(ROW_TERMS, first + id),  \
                   first + id < table->queries);
#else
#define FETCH_STREAMED(stage, first)                                                    \
    FETCH(STREAMED_TILE(stage, 0, false), STREAMED, KEY, first, table->keys, key_width) \
    FETCH(STREAMED_TILE(stage, 1, false), STREAMED, VALUE, first, table->keys, value_width)
#endif

#define STORE_ROWS(o, sums, factor, width) EACH(pair, WIDTH / 4) {               \
        uint i = pair * 2;                                                       \
        if (band_start + ROW_OF(i) < own_count && COLUMN_OF(i) < table->width)   \
            *(global uint *)(ROW_AT(o, band_start + ROW_OF(i)) + COLUMN_OF(i)) = \
                NARROW_PAIR(sums[i] * (factor), sums[i + 1] * (factor));         \
    }

// Multiplies each of a warp group's own rows by each streamed row.
#define PAIR_UP(products, tile)                                                            \
    MULTIPLY(MULTIPLY_PAIRS, products, 1, STREAMED, from_band(OWN_TILE(tile), warp_group), \
             STREAMED_TILE(stage, tile, false), WIDTH / 16, false)

#define QUERY_OF(i) (BY_KEY ? start + COLUMN_OF(i) : band_start + ROW_OF(i))
#define KEY_OF(i) (BY_KEY ? band_start + ROW_OF(i) : start + COLUMN_OF(i))

// Past the edges, the mask's formula reads the last query or key again.
#define AT_SCORE(i)                                                                                   \
    index_t at[OPERANDS];                                                                             \
    index_t query = min(QUERY_OF(i), table->queries - 1), key = min(KEY_OF(i), table->keys - 1);      \
    EACH_OPERAND at[o] = head_at[o] + (ALONG_QUERIES >> o & 1 ? query * table->line_strides[o] : 0) + \
                         (ALONG_KEYS >> o & 1 ? key * table->lane_strides[o] : 0);

// The value of another of the four work-items that share a row.
#define row_neighbour(own, distance) as_float(from_lane(as_uint(own), id ^ (distance)))

#if DROPOUT
// Bit j says whether dropout keeps the score with index `first` + j. One run of Philox serves four neighbours,
// so rows whose length is no multiple of 4 are ragged: they take one more.
INLINE uint kept_run(ulong first, int count, ulong seed, ulong offset, uint threshold, bool is_ragged) {
    ulong bits = 0;
    EACH(i, count / 4 + 1) if (i < count / 4 || is_ragged) {
        uint4 words = philox4((first & ~3UL) + 4 * i, seed, offset);
        uint four = (words.x > threshold) | (words.y > threshold) << 1 | (words.z > threshold) << 2 |
                    (words.w > threshold) << 3;
        bits |= (ulong)four << 4 * i;
    }
    return bits >> first % 4 & ((1UL << count) - 1);
}
#define KEPT_RUN(query, key, count)                                                                  \
    kept_run(((ulong)(head * turns + turn) * table->queries + (query)) * table->keys + (key), count, \
             seed, counter, threshold, table->keys % 4)

// Each lane draws for 32 of its warp's 16 x 64 scores, in runs along the keys.
// It then collects the words that hold the bits of its own scores.
#if BY_KEY
#define DRAW                                                                                                     \
    index_t first_query = start + id % 32 * 2, first_key = band_start + WARP_ROW;                                \
    uint drawn = KEPT_RUN(first_query, first_key, 16) | KEPT_RUN(first_query + 1, first_key, 16) << 16, kept[8]; \
    EACH(i, 8) kept[i] = from_lane(drawn, i * 4 + id % 4) >> id % 32 / 4;
#define IS_KEPT(i) (kept[(i) / 4] & 1u << ((i) % 2 * 16 + HALF_OF(i) * 8))
#else
#define DRAW                                                                              \
    uint drawn = KEPT_RUN(band_start + ROW_OF(id & 2), start + id % 2 * 32, 32), kept[4]; \
    EACH(i, 4) kept[i] = from_lane(drawn, id / 4 * 4 + i) >> id % 4 * 2;
#define IS_KEPT(i) (kept[HALF_OF(i) * 2 + (i) / 16] & 1u << ((i) / 4 % 4 * 8 + (i) % 2))
#endif
#define DROPPED(i, value) (IS_KEPT(i) ? (value) * gain : 0)
#else
#define DROPPED(i, value) (value)
#endif

#define NARROW(pairs, values)                                                     \
    uint pairs[SCORES / 2];                                                       \
    EACH(i, SCORES / 2) pairs[i] = NARROW_PAIR(values[2 * i], values[2 * i + 1]); \
    PIN_HELD(pairs, SCORES / 2)

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void attention(BUFFERS, TABLE_ARGUMENT) {
    MOVE_TO_BASES
    LOCAL_MEMORY(shared, ROW_TERMS_START + BY_KEY * 2 * STREAMED * 16)
    uint id = get_local_id(0), warp_group = own_warp_group();
    index_t own_count = BY_KEY ? table->keys : table->queries, streamed_count = BY_KEY ? table->queries : table->keys;
    index_t head = (index_t)get_group_id(0) / table->blocks, block = (index_t)get_group_id(0) - head * table->blocks;
    index_t own_start = (BY_KEY ? block : table->blocks - 1 - block) * OWN;  // under a causal mask, the longest first
    index_t band_start = own_start + warp_group * 64;
    index_t begin = CAUSAL && BY_KEY ? own_start : 0;
    index_t end = CAUSAL && !BY_KEY ? min(own_start + OWN, streamed_count) : streamed_count;

    // Without a mask, scores are scaled only on their way into the exponent.
    float scale = as_float((uint)table->scale);
#ifdef SCORE
    float unit = 1;
#else
    float unit = scale;
#endif
    float sums[WIDTH / 2], value_sums[WIDTH / 2], top[2] = {-INFINITY, -INFINITY}, mass[2] = {0, 0};
    EACH(i, WIDTH / 2) sums[i] = value_sums[i] = 0;

    // Several heads of queries may share these keys.
    index_t head_at[OPERANDS], turns = BY_KEY ? table->group : 1;
    _Pragma("unroll 1") for (index_t turn = 0; turn < turns; turn++) {
        EACH_OPERAND head_at[o] = table->starts[o];
        advance(head_at, table->loops, 3, head * turns + turn);
#if BY_KEY
        AWAIT_COPIES(0)
        if (turn == 0) {
            FETCH(OWN_TILE(0), OWN, KEY, own_start, own_count, key_width)
            FETCH(OWN_TILE(1), OWN, VALUE, own_start, own_count, value_width)
        }
#else
        FETCH(OWN_TILE(0), OWN, QUERY, own_start, own_count, key_width)
#endif
#if KERNEL == QUERY_GRADIENT
        FETCH(OWN_TILE(1), OWN, DIFF_DST, own_start, own_count, value_width)
        float4 own_terms[2];
        EACH(i, 2)
            own_terms[i] = *(global const float4 *)ROW_AT(ROW_TERMS, min(band_start + ROW_OF(2 * i), own_count - 1));
#endif
        FETCH_STREAMED(0, begin)
        END_COPIES
#if DROPOUT
        float gain;
        ulong seed, counter;
        uint threshold;
        { index_t *at = head_at; { SEED } { COUNTER } { THRESHOLD } { GAIN } }
#endif

        uint stage = 0;
        _Pragma("unroll 1") for (index_t start = begin; start < end; start += STREAMED, stage ^= 1) {
            AWAIT_COPIES(0)
            float scores[SCORES], diffs[SCORES];
            START_PRODUCTS
            PAIR_UP(scores, 0)
#if KERNEL != FORWARD
            PAIR_UP(diffs, 1)
#endif
            END_PRODUCTS
            if (start + STREAMED < end) { FETCH_STREAMED(stage ^ 1, start + STREAMED) }
            END_COPIES
#if DROPOUT
            DRAW
#endif
            AWAIT_PRODUCTS(0)
            PIN(scores, SCORES)
#ifdef SCORE
            EACH(i, SCORES) {
                AT_SCORE(i)
                float product = scores[i], score;
                SCORE
                scores[i] = score;
            }
#endif
            bool meets_diagonal = CAUSAL && (BY_KEY ? start < own_start + OWN : start + STREAMED > own_start);
            if (meets_diagonal || start + STREAMED > streamed_count) EACH(i, SCORES) {
                bool is_seen = (start + COLUMN_OF(i) < streamed_count) & (!CAUSAL | (KEY_OF(i) <= QUERY_OF(i)));
                scores[i] = is_seen ? scores[i] : -INFINITY;
            }

#if KERNEL == FORWARD
            // The sums so far are relative to the top score so far, and shrink when that rises.
            float new_top[2] = {top[0], top[1]}, base[2], shrink[2];
            EACH(i, SCORES) new_top[HALF_OF(i)] = fmax(new_top[HALF_OF(i)], scores[i]);
            EACH(i, 2) {
                EACH(far, 2) new_top[i] = fmax(new_top[i], row_neighbour(new_top[i], 1 << far));
                base[i] = new_top[i] == -INFINITY ? 0 : new_top[i];
                shrink[i] = quick_exp2((top[i] - base[i]) * (unit * LOG2_E));
                top[i] = new_top[i];
                mass[i] *= shrink[i];
            }
            EACH(i, SCORES) {
                float weight = quick_exp2((scores[i] - base[HALF_OF(i)]) * (unit * LOG2_E));
                mass[HALF_OF(i)] += weight;
                scores[i] = DROPPED(i, weight);
            }
            EACH(i, WIDTH / 2) sums[i] *= shrink[HALF_OF(i)];
            NARROW(weights, scores)
            PIN(sums, WIDTH / 2)
            START_PRODUCTS
            MULTIPLY_HELD(MULTIPLY_WEIGHTS, sums, WIDTH, weights, STREAMED_TILE(stage, 1, true), STREAMED / 16)
#else
            PIN(diffs, SCORES)
            EACH(i, SCORES) {
                // A query's top score, the rest of its log-sum-exp, and the sum of dst * diff_dst.
#if BY_KEY
                float4 terms = STAGED_ROW_TERMS(stage)[COLUMN_OF(i)];
#else
                float4 terms = own_terms[HALF_OF(i)];
#endif
                float weight = quick_exp2(fma(scores[i] * unit - terms.x, LOG2_E, -LOG2_E * terms.y));
                diffs[i] = weight * (DROPPED(i, diffs[i]) - terms.z);
                scores[i] = DROPPED(i, weight);
            }
            NARROW(diff_scores, diffs)
            PIN(sums, WIDTH / 2)
#if BY_KEY
            NARROW(weights, scores)
            PIN(value_sums, WIDTH / 2)
#endif
            START_PRODUCTS
            MULTIPLY_HELD(MULTIPLY_WEIGHTS, sums, WIDTH, diff_scores, STREAMED_TILE(stage, 0, true), STREAMED / 16)
#if BY_KEY
            MULTIPLY_HELD(MULTIPLY_WEIGHTS, value_sums, WIDTH, weights, STREAMED_TILE(stage, 1, true), STREAMED / 16)
#endif
#endif
            END_PRODUCTS
            AWAIT_PRODUCTS(0)
            PIN(sums, WIDTH / 2)
#if BY_KEY
            PIN(value_sums, WIDTH / 2)
#endif
        }
    }

#if KERNEL == FORWARD
    float share[2];
    EACH(i, 2) {
        EACH(far, 2) mass[i] += row_neighbour(mass[i], 1 << far);
        mass[i] = maximum(mass[i], 1);  // the top score adds 1, so this changes only a row that is all masked
        share[i] = 1 / mass[i];
#ifdef WORKSPACE
        if (id % 4 == 0 && band_start + ROW_OF(2 * i) < own_count) {
            global float *terms = ROW_AT(WORKSPACE, band_start + ROW_OF(2 * i));
            terms[0] = top[i] == -INFINITY ? 0 : top[i] * unit;
            terms[1] = log(mass[i]);
        }
#endif
    }
    STORE_ROWS(DST, sums, share[HALF_OF(i)], value_width)
#elif BY_KEY
    AWAIT_COPIES(0)  // a causal block may have had no queries to wait for
    STORE_ROWS(DIFF_KEY, sums, scale, key_width)
    STORE_ROWS(DIFF_VALUE, value_sums, 1, value_width)
#else
    STORE_ROWS(DIFF_QUERY, sums, scale, key_width)
#endif
}
