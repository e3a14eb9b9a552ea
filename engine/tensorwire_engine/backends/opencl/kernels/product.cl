// A matrix product for any GPU. Each work-item sums M_SHARE x N_SHARE results of its work-group's tile.
// With 4 TEAMS the tile is half as wide and high, and each team multiplies a quarter of every step along k.
//
// The host defines what factors.cl needs; sum_t, DEPTH, TEAMS; and three formulas of the offsets `at`: LEFT and RIGHT,
// which set the elements of `factor`, and RESULT, the epilogue, which stores `sum`.

#define M_SHARE (LEFT_SIDE / (TEAMS == 1 ? 16 : 8))
#define N_SHARE (RIGHT_SIDE / (TEAMS == 1 ? 16 : 8))
#define RESULTS (LEFT_SIDE * RIGHT_SIDE / GROUP)
#define EACH_SUM UNROLLED for (int i = 0; i < M_SHARE; i++) UNROLLED for (int j = 0; j < N_SHARE; j++)
#define EACH_IN_RUN(F) UNROLLED for (int i = 0; i < F##_RUN; i++)

// A work-item's share comes in runs of 4, so that neighbours read local memory without conflicts.
#define PLACE(item, i) ((i) / 4 * 64 + (item) * 4 + (i) % 4)

// Local memory holds both factors in two stages, so that one barrier a step is enough.
#define PITCH (LEFT_SIDE + RIGHT_SIDE + 4)

// Neighbouring work-items fetch neighbours in memory, whichever way the factor lies.
#define SPOT(F)                                                                         \
    uint across = (F##_ALONG_K ? DEPTH : F##_SIDE) / F##_RUN;                           \
    uint inner = id % across * F##_RUN, outer = id / across + fetch * (GROUP / across); \
    uint side = F##_ALONG_K ? outer : inner, depth = F##_ALONG_K ? inner : outer;

#define FETCH(F, start) EACH_FETCH(F) {  \
        FIND_FETCH(F, start)             \
        sum_t *factor = F##_next[fetch]; \
        EACH_IN_RUN(F) factor[i] = 0;    \
        F##_FORMULA                      \
    }

#define STAGE(F, first) EACH_FETCH(F) {                                      \
        SPOT(F)                                                              \
        local sum_t *to = staged + first + (depth * PITCH + side);           \
        EACH_IN_RUN(F) to[F##_ALONG_K ? i * PITCH : i] = F##_next[fetch][i]; \
    }
#define STAGE_BOTH STAGE(LEFT, 0) STAGE(RIGHT, LEFT_SIDE) barrier(CLK_LOCAL_MEM_FENCE);

#define READ_WORD(DTYPE, WORD, from) {                                                \
        union { WORD word; DTYPE items[4]; } own = {*(global const WORD *)(from)};    \
        UNROLLED for (int i = 0; i < 4; i++) factor[i] = widen_##DTYPE(own.items[i]); \
    }

// The offsets of this work-item's i-th result, and whether the tile reaches that far.
#define FIND_RESULT(at, i)                                                                \
    uint own_m = TEAMS == 1 ? PLACE(row, i / N_SHARE) : id * RESULTS / RIGHT_SIDE;        \
    uint own_n = TEAMS == 1 ? PLACE(column, i % N_SHARE) : id * RESULTS % RIGHT_SIDE + i; \
    index_t at[OPERANDS];                                                                 \
    EACH_OPERAND at[o] = batch_at[o];                                                     \
    advance(at, LEFT_LOOPS, m + own_m);                                                   \
    advance(at, RIGHT_LOOPS, n + own_n);                                                  \
    bool is_result = own_m < LEFT_sides && own_n < RIGHT_sides;

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void product(BUFFERS, TABLE_ARGUMENT) {
    MOVE_TO_BASES
    local sum_t shared[2 * DEPTH * PITCH] __attribute__((aligned(16)));

    // A warp forms 4 rows of 8, so that it reads each operand from local memory in one transaction.
    uint id = get_local_id(0);
#if TEAMS == 1
    uint team = 0, row = id / 64 * 4 + id / 8 % 4, column = id / 32 % 2 * 8 + id % 8;
#else
    uint team = id / 64, row = id / 8 % 8, column = id % 8;
#endif
    FIND_TILE(get_group_id(0))
    FIND_SIDES(LEFT, m)
    FIND_SIDES(RIGHT, n)

    sum_t sums[M_SHARE][N_SHARE], LEFT_next[FETCHES(LEFT)][LEFT_RUN], RIGHT_next[FETCHES(RIGHT)][RIGHT_RUN];
    EACH_SUM sums[i][j] = 0;
    local sum_t *staged = shared;
    uint stage = 0;
    FETCH(LEFT, begin)
    FETCH(RIGHT, begin)
    STAGE_BOTH
    for (index_t start = begin; start < end; start += DEPTH) {
        FETCH(LEFT, start + DEPTH)  // in flight during the multiplications
        FETCH(RIGHT, start + DEPTH)
        local sum_t *own_steps = staged + team * (DEPTH / TEAMS) * PITCH;
        local sum_t *left = own_steps + row * 4, *right = own_steps + LEFT_SIDE + column * 4;
        UNROLLED for (int step = 0; step < DEPTH / TEAMS; step++) {
            sum_t a[M_SHARE], b[N_SHARE];
            UNROLLED for (int i = 0; i < M_SHARE; i++) a[i] = left[step * PITCH + PLACE(0, i)];
            UNROLLED for (int j = 0; j < N_SHARE; j++) b[j] = right[step * PITCH + PLACE(0, j)];
            EACH_SUM sums[i][j] = MULTIPLY_ADD(a[i], b[j], sums[i][j]);
        }
        stage ^= 1;
        staged = shared + stage * DEPTH * PITCH;
        STAGE_BOTH
    }

    sum_t finished[RESULTS];  // a copy, so that indexing it cannot drive `sums` out of the registers
#if TEAMS == 1
    EACH_SUM finished[i * N_SHARE + j] = sums[i][j];
#else
    EACH_SUM shared[(team * LEFT_SIDE + PLACE(row, i)) * RIGHT_SIDE + PLACE(column, j)] = sums[i][j];
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLLED for (int i = 0; i < RESULTS; i++) {
        UNROLLED for (int other = 0; other < TEAMS; other++) {
            sum_t term = shared[other * RESULTS * GROUP + id * RESULTS + i];
            finished[i] = other ? finished[i] + term : term;
        }
    }
#endif
#ifdef TERM
    bool has_nan = false;
    UNROLLED for (int i = 0; i < RESULTS; i++) has_nan |= isnan(finished[i]);
    _Pragma("unroll 1") for (int i = 0; has_nan && i < RESULTS; i++) {
        FIND_RESULT(result_at, i)
        if (!is_result) continue;
        SUM_WITHOUT_PADDING(total, result_at)
        UNROLLED for (int j = 0; j < RESULTS; j++) finished[j] = j == i && isnan(finished[j]) ? total : finished[j];
    }
#endif
    UNROLLED_RESULTS for (int i = 0; i < RESULTS; i += LANES) {
        FIND_RESULT(at, i)
        sum_t *sum = finished + i;
        if (is_result) { RESULT }
    }
}
