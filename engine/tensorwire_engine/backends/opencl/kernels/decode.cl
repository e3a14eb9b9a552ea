// Attention of one query over one chunk of a paged cache. A work-group takes KEYS keys, and up to four of the heads
// that share them, which are the components of a float4.
//
// Rows move as vectors of 8 elements. The host defines VECTORS, a power of two that a row's vectors do not exceed; and
// DOT_STEPS and IN_FLIGHT, the steps over the keys and over the values whose loads are in flight together.

typedef struct {
    long query, cache, page_table, positions, dst, statistics;  // where each starts, in elements
    long query_strides[4], dst_strides[5], table_strides[2], position_stride;
    long heads, sharing, chunks, width, pages, page_size, keys, window, scale;
} Table;

typedef union {
    word_t word;
    cache_t items[8];
} Vector;

#define HIDDEN (-1L)
#define TEAM 4                    // work-items that share a key's dot product
#define SLICES (GROUP / VECTORS)  // work-items that share a vector of the result
#define TEAMS (GROUP / TEAM)
#define OWN_KEYS (KEYS / TEAMS)
#define RUN 16                    // work-items that each find the top of some scores

INLINE Vector load_vector(global const word_t *words, long row, uint index, uint vectors) {
    Vector vector = {0};
    if (row != HIDDEN && index < vectors) vector.word = words[row + index];
    return vector;
}

#define LOAD_VALUES(step) UNROLLED for (uint k = 0; k < IN_FLIGHT; k++) \
    ahead[k] = load_vector(values, rows[(step + k) * SLICES + slice], own_vector, vectors);

INLINE float of_head(float4 x, uint head) { return head & 2 ? (head & 1 ? x.w : x.z) : (head & 1 ? x.y : x.x); }

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void decode(global const query_t *restrict query, global const cache_t *restrict cache,
            global const page_t *restrict page_table, global const position_t *restrict positions,
            global dst_t *restrict dst, global float *restrict statistics, const Table table) {
    local float4 queries[8 * VECTORS], parts[TEAM * GROUP], tops[RUN], totals[SLICES];
    local long rows[GROUP];
    local float4 *weights = parts;
    local float *results = (local float *)(parts + GROUP);

    uint id = get_local_id(0), chunks = table.chunks, sharing = table.sharing, quads = (sharing + 3) / 4;
    uint place = get_group_id(0), first = place % quads * 4, chunk = place / quads % chunks;
    uint shared = place / quads / chunks, head = shared % (uint)table.heads, sequence = shared / (uint)table.heads;
    uint width = table.width, vectors = width / 8, page_size = table.page_size, key = chunk * KEYS + id;

    long position = positions[table.positions + sequence * table.position_stride], page = HIDDEN;
    page_table += table.page_table + sequence * table.table_strides[0];
    if (id < KEYS && key < table.keys) page = page_table[key / page_size * table.table_strides[1]];
    if (id < 8 * VECTORS) {
        float own[4];
        query += table.query + sequence * table.query_strides[0] + head * table.query_strides[1];
        UNROLLED for (uint i = 0; i < 4; i++) {
            long at = min(first + i, sharing - 1) * table.query_strides[2] + id * table.query_strides[3];
            own[i] = id < width ? as_float((uint)table.scale) * WIDEN_QUERY(query[at]) : 0;
        }
        queries[id % 8 * VECTORS + id / 8] = (float4)(own[0], own[1], own[2], own[3]);
    }
    bool is_near = key <= position && (!table.window || position - key < table.window);
    bool is_seen = is_near && page >= 0 && page < table.pages, has_work = chunk * KEYS <= position;
    rows[id] = is_seen ? ((page * 2 * table.heads + head) * page_size + key % page_size) * vectors : HIDDEN;
    global const word_t *keys = (global const word_t *)(cache + table.cache);
    global const word_t *values = keys + table.heads * page_size * vectors;
    barrier(CLK_LOCAL_MEM_FENCE);

    Vector ahead[IN_FLIGHT];
    uint slice = id / VECTORS, own_vector = id % VECTORS;
    if (KEYS < GROUP) LOAD_VALUES(0)  // in a long chunk, that would take too many registers

    // A team takes several keys at once, so that each load of the queries serves them all.
    float4 dots[OWN_KEYS] = {0};
    UNROLLED_BY(DOT_STEPS) for (uint step = 0; step < (has_work ? VECTORS / TEAM : 0); step++) {
        uint index = step * TEAM + id % TEAM;
        Vector own[OWN_KEYS];
        UNROLLED for (uint k = 0; k < OWN_KEYS; k++)
            own[k] = load_vector(keys, rows[k * TEAMS + id / TEAM], index, vectors);
        UNROLLED for (uint i = 0; i < 8; i++) UNROLLED for (uint k = 0; k < OWN_KEYS; k++)
            dots[k] = mad((float4)WIDEN_CACHE(own[k].items[i]), queries[i * VECTORS + index], dots[k]);
    }
    UNROLLED for (uint k = 0; k < OWN_KEYS; k++) parts[id % TEAM * GROUP + k * TEAMS + id / TEAM] = dots[k];
    barrier(CLK_LOCAL_MEM_FENCE);

    float4 score = 0, top = -INFINITY;
    if (is_seen) UNROLLED for (uint member = 0; member < TEAM; member++) score += parts[member * GROUP + id];
    weights[id] = score = is_seen ? score : top;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (id < RUN) {
        UNROLLED for (uint i = 0; i < KEYS / RUN; i++) top = fmax(top, weights[i * RUN + id]);
        tops[id] = top;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLLED for (uint i = 0; i < RUN; i++) top = fmax(top, tops[i]);
    weights[id] = exp(score - select(top, (float4)0, top == -INFINITY));
    barrier(CLK_LOCAL_MEM_FENCE);

    float4 sums[8] = {0}, total = 0;
    UNROLLED_BY(1) for (uint step = 0; step < (has_work ? KEYS / SLICES : 0); step += IN_FLIGHT) {
        if (KEYS == GROUP) LOAD_VALUES(step)
        UNROLLED for (uint k = 0; k < IN_FLIGHT; k++) {
            float4 weight = weights[(step + k) * SLICES + slice];
            total += weight;
            UNROLLED for (uint i = 0; i < 8; i++)
                sums[i] = mad((float4)WIDEN_CACHE(ahead[k].items[i]), weight, sums[i]);
        }
    }
    if (!own_vector) totals[slice] = total;
    barrier(CLK_LOCAL_MEM_FENCE);
    total = 0;
    for (uint i = 0; i < SLICES; i++) total += totals[i];

    dst += table.dst + sequence * table.dst_strides[0] + head * table.dst_strides[1] + chunk * table.dst_strides[3];
    UNROLLED_BY(1) for (uint own = 0; own < 4; own++) {
        bool is_head = first + own < sharing;
        UNROLLED for (uint i = 0; i < 8; i++) results[i * (GROUP + 4) + id] = of_head(sums[i], own);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (is_head && id < width) {
            float sum = 0;
            for (uint i = 0; i < SLICES; i++) sum += results[id % 8 * (GROUP + 4) + i * VECTORS + id / 8];
            // The top score adds 1 to the total, so the maximum changes only a chunk in which no key is seen.
            sum *= 1 / maximum(of_head(total, own), 1);
            dst[(first + own) * table.dst_strides[2] + id * table.dst_strides[4]] = NARROW_DST(sum);
        }
        long pair = table.statistics + 2 * (((long)shared * sharing + first + own) * chunks + chunk);
        if (is_head && id < 2) statistics[pair + id] = of_head(id ? total : top, own);
        barrier(CLK_LOCAL_MEM_FENCE);
    }
}
