// A sweep with reductions. A team of work-items walks one part of a row, once for each level of nesting.
//
// A work-item's lanes are neighbours in memory: further elements of its row if ROW_LANES is 1, else further rows.
// The order of every sum follows from the table alone, so that results repeat bit for bit.
//
// SIZES: rows, length and part_length, all in tiles; groups_per_part; team, a power of two; row_length,
// in elements; rows_are_runs, whether neighbouring work-items share a row; kept_rank, then reduced_rank, of the loops.

// A reducer has a State, an empty one, a way to merge two, and a way to take the `seen`-th value.
#define REDUCER(NAME, TYPE, EMPTY, MERGED)                      \
    typedef TYPE NAME##_State;                                  \
    INLINE TYPE NAME##_empty(void) { return EMPTY; }            \
    INLINE TYPE NAME##_merge(TYPE a, TYPE b) { return MERGED; } \
    INLINE TYPE NAME##_take(TYPE a, real seen, TYPE b) { return MERGED; }
REDUCER(sum_real, real, 0, a + b)
REDUCER(product_real, real, 1, a * b)
REDUCER(largest_real, real, -INFINITY, maximum(a, b))
REDUCER(smallest_real, real, INFINITY, minimum(a, b))
REDUCER(sum_whole, long, 0, (ulong)a + (ulong)b)
REDUCER(product_whole, long, 1, (ulong)a * (ulong)b)
REDUCER(largest_whole, long, LONG_MIN, max(a, b))
REDUCER(smallest_whole, long, LONG_MAX, min(a, b))

typedef struct {
    real count, mean, spread;
} moments_State;

INLINE moments_State moments_empty(void) { return (moments_State){0, 0, 0}; }

// Welford's update. All lanes share `seen`, and so the division.
INLINE moments_State moments_take(moments_State a, real seen, real x) {
    real distance = x - a.mean, mean = mad(distance, STEPS ? 1 / seen : approximate_div(1, seen), a.mean);
    return (moments_State){seen, mean, mad(distance, x - mean, a.spread)};
}

INLINE moments_State moments_merge(moments_State a, moments_State b) {
    real count = a.count + b.count, share = approximate_div(b.count, fmax(count, (real)1)), distance = b.mean - a.mean;
    real between = distance * (distance * a.count * share);
    return (moments_State){count, a.mean + distance * share, a.spread + b.spread + between};
}

#define EACH_ROW_LANE UNROLLED for (int lane = 0; lane < ROW_LANES; lane++)

#define START(state, REDUCER)     \
    REDUCER##_State state[LANES]; \
    UNROLLED for (int lane = 0; lane < LANES; lane++) state[lane] = REDUCER##_empty();

// A short row has a fixed number of STEPS. Its walks are then straight code with the same loads, so the compiler keeps
// the row in registers. Only the first WHOLE_STEPS need no guard. A spare team repeats the first row.
#if STEPS
#define EACH_STEP UNROLLED for (index_t i = 0; i < STEPS; i++)
#define STEP (i < WHOLE_STEPS ? member + i * team : min(member + i * team, table->length - 1))
#define IF_DUE if (i < WHOLE_STEPS || member + i * team < table->length)
#else
#define EACH_STEP UNROLLED_WALK for (index_t i = 0; i < steps; i++)
#define STEP (begin + member + i * team)
#define IF_DUE
#endif

// A ragged row ends within its last vector. That is loaded whole, since it is aligned, and its other lanes are ignored.
#if IS_RAGGED
#define IF_IN_ROW if (lane < lanes_in_row)
#undef STORE
#define STORE(o)                                                                                                 \
    if (lanes##o == 1 || lanes_in_row >= LANES) { STORE_TILE(o) }                                                \
    else UNROLLED for (int i = 0; i < lanes##o; i++) if (i < lanes_in_row) *POINTER(o, at[o] + i) = tile##o.items[i];
#else
#define IF_IN_ROW
#endif

#define BEGIN_WALK                                                 \
    EACH_STEP {                                                    \
        index_t at[OPERANDS];                                      \
        EACH_OPERAND at[o] = row_at[o];                            \
        advance(at, table->loops + KEPT_RANK, REDUCED_RANK, STEP); \
        lanes_in_row = table->row_length - STEP * LANES;           \
        real seen = i + 1;
#define END_WALK }

// The host defines IS_TEAM_A_RUN where members are neighbours, and IS_ALONE where a work-item has its rows to itself.
// MERGE leaves the row's result with every member and lane.
#if NVIDIA_SM >= 70 && IS_TEAM_A_RUN
// Within a warp, by shuffles; then each member adds up the team's warps.
#define SHUFFLE(how, operand)                            \
    other.value = merged;                                \
    UNROLLED for (int i = 0; i < sizeof(other) / 4; i++) \
        asm volatile("shfl.sync." how ".b32 %0, %0, %1, 31, -1;" : "+r"(other.words[i]) : "r"(operand));

#define MERGE(state, REDUCER) {                                                                          \
        REDUCER##_State merged = state[0];                                                               \
        UNROLLED for (int lane = 1; lane < LANES; lane++) merged = REDUCER##_merge(merged, state[lane]); \
        union { REDUCER##_State value; uint words[sizeof(REDUCER##_State) / 4]; } other;                 \
        UNROLLED for (uint gap = 16; gap; gap /= 2) if (gap < team) {                                    \
            SHUFFLE("down", gap)                                                                         \
            merged = REDUCER##_merge(merged, other.value);                                               \
        }                                                                                                \
        if (team <= 32) {                                                                                \
            SHUFFLE("idx", (id - member) % 32)                                                           \
            merged = other.value;                                                                        \
        } else {                                                                                         \
            local REDUCER##_State *slots = (local REDUCER##_State *)shared + (id - member) / 32;         \
            if (member % 32 == 0) slots[member / 32] = merged;                                           \
            barrier(CLK_LOCAL_MEM_FENCE);                                                                \
            merged = slots[0];                                                                           \
            for (uint warp = 1; warp < team / 32; warp++) merged = REDUCER##_merge(merged, slots[warp]); \
            barrier(CLK_LOCAL_MEM_FENCE);                                                                \
        }                                                                                                \
        UNROLLED for (int lane = 0; lane < LANES; lane++) state[lane] = merged;                          \
    }
#elif IS_ALONE
#define MERGE(state, REDUCER)
#else
#if NVIDIA_SM
#define ROLLED _Pragma("unroll 1")
#else
#define ROLLED  // on a `do` loop, the pragma crashes Mesa's compiler
#endif
// Each member's states are one line of a matrix in local memory. The whole work-group halves that until one is left.
// The loop is always entered, since each barrier that may be skipped doubles the time that PoCL takes to compile.
#define MERGE(state, REDUCER) {                                                                                      \
        local REDUCER##_State *slots = (local REDUCER##_State *)shared;                                              \
        UNROLLED for (int lane = ROW_LANES; lane < LANES; lane++) state[0] = REDUCER##_merge(state[0], state[lane]); \
        EACH_ROW_LANE slots[(member * ROW_LANES + lane) * teams + own_team] = state[lane];                           \
        barrier(CLK_LOCAL_MEM_FENCE);                                                                                \
        uint gap = GROUP / 2 * ROW_LANES;                                                                            \
        ROLLED do {                                                                                                  \
            _Pragma("unroll 1") for (uint slot = id; slot < gap && team > 1; slot += GROUP)                          \
                slots[slot] = REDUCER##_merge(slots[slot], slots[slot + gap]);                                       \
            barrier(CLK_LOCAL_MEM_FENCE);                                                                            \
        } while ((gap /= 2) >= teams * ROW_LANES);                                                                   \
        UNROLLED for (int lane = 0; lane < LANES; lane++) state[lane] = slots[lane % ROW_LANES * teams + own_team];  \
        barrier(CLK_LOCAL_MEM_FENCE);                                                                                \
    }
#endif

#define ONCE_A_ROW if (has_row && member == 0)

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void reduce(BUFFERS, TABLE_ARGUMENT) {
    MOVE_TO_BASES
    local ulong shared[GROUP * ROW_LANES * STATE_BYTES / 8];

    uint id = get_local_id(0), team = TEAM, team_bits = 31 - clz(team), teams = GROUP >> team_bits;
    uint member = ROWS_ARE_RUNS ? id & (team - 1) : id * team / GROUP;
    uint own_team = ROWS_ARE_RUNS ? id >> team_bits : id & (teams - 1);
    index_t group = get_group_id(0), part = STEPS ? 0 : group / table->groups_per_part;
    index_t row = (group - part * table->groups_per_part) * teams + own_team;
    bool has_row = row < table->rows;  // spare teams must still reach the barriers
    index_t begin = part * table->part_length, end = min(begin + table->part_length, table->length);
    index_t steps = has_row && begin < end ? (end - begin + team - 1 - member) >> team_bits : 0;

    index_t row_at[OPERANDS], *at = row_at, lanes_in_row = 0;
    EACH_OPERAND at[o] = table->starts[o] + part * table->part_strides[o];
    advance(at, table->loops, KEPT_RANK, has_row ? row : 0);
    BODY
}
