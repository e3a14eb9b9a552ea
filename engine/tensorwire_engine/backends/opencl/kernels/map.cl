// A sweep without reductions: one tile for each work-item.
// SIZES: tiles, and the rank of their loops.

// Not a function: Oclgrind cannot run one that was inlined with restrict parameters.
#define MAP_TILE(TILE)                     \
    index_t tile = TILE, at[OPERANDS];     \
    if (tile >= table->tiles) return;      \
    EACH_OPERAND at[o] = table->starts[o]; \
    advance(at, table->loops, RANK, tile); \
    BODY

#ifndef JOBS
kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void map(BUFFERS, TABLE_ARGUMENT) { MAP_TILE(get_global_id(0)) }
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
    MAP_TILE(get_global_id(0) - first_groups[job] * GROUP)
}
#endif
