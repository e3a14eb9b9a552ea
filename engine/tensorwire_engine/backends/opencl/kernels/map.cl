// A sweep without reductions. Each work-item takes REPEATS tiles, GROUP apart.
// SIZES: tiles, and the rank of their loops.

// Not a function: Oclgrind cannot run one that was inlined with restrict parameters.
#define MAP_TILE(tile) {                       \
        index_t at[OPERANDS];                  \
        EACH_OPERAND at[o] = table->starts[o]; \
        advance(at, table->loops, RANK, tile); \
        BODY                                   \
    }

#define MAP_TILES(group)                                                                           \
    MOVE_TO_BASES                                                                                  \
    index_t first = (index_t)(group) * (GROUP * REPEATS) + (uint)get_local_id(0);                  \
    if (first + (REPEATS - 1) * GROUP < table->tiles) {                                            \
        UNROLLED for (int repeat = 0; repeat < REPEATS; repeat++) MAP_TILE(first + repeat * GROUP) \
    } else if (REPEATS > 1) {                                                                      \
        _Pragma("unroll 1") for (; first < table->tiles; first += GROUP) MAP_TILE(first)           \
    }

#ifndef JOBS
kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void map(BUFFERS, TABLE_ARGUMENT) { MAP_TILES(get_group_id(0)) }
#else
// Several sweeps of one formula in one launch. `words` holds each job's first work-group, then where in `words` each
// job's table starts, then the tables.

// A branch that the whole work-group takes costs less than selecting among all the jobs' pointers.
#define CASE(JOB) case JOB: TAKE_BUFFERS_OF(JOB) break;

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void map(SHARED_ARGUMENTS EACH_JOB(ARGUMENTS_OF) constant index_t *words) {
    constant index_t *first_groups = words, *table_starts = words + JOBS;
    int job = 0;  // the last that starts at or before this work-group; spare ones start past the end
    UNROLLED for (int jobs = JOBS; jobs > 1; jobs -= jobs / 2)
        if (get_group_id(0) >= first_groups[job + jobs / 2]) job += jobs / 2;
    OWN_BUFFERS
    switch (job) { EACH_JOB(CASE) }
    constant Table *table = (constant Table *)(words + table_starts[job]);
    MAP_TILES(get_group_id(0) - first_groups[job])
}
#endif
