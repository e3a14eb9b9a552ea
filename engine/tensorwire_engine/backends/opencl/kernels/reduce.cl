// A sweep with reductions. A team of work-items walks one part of a row, once for each pass.
//
// A work-item's lanes are neighbours in memory: further elements of its row if ROW_LANES is 1, else further rows.
// The order of every sum follows from the table alone, so that results repeat bit for bit.
//
// SIZES: rows, length and part_length, all in tiles; groups_per_part; team; member_step and row_step, the distances
// between the work-items of a team and of neighbouring rows; kept_rank, then reduced_rank, of the loops.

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
    real distance = x - a.mean, mean = mad(distance, 1 / seen, a.mean);
    return (moments_State){seen, mean, mad(distance, x - mean, a.spread)};
}

INLINE moments_State moments_merge(moments_State a, moments_State b) {
    real count = a.count + b.count, share = b.count / fmax(count, (real)1), distance = b.mean - a.mean;
    real between = distance * (distance * a.count * share);
    return (moments_State){count, a.mean + distance * share, a.spread + b.spread + between};
}

#define EACH_ROW_LANE UNROLLED for (int lane = 0; lane < ROW_LANES; lane++)

#define START(state, REDUCER)     \
    REDUCER##_State state[LANES]; \
    UNROLLED for (int lane = 0; lane < LANES; lane++) state[lane] = REDUCER##_empty();

#define BEGIN_PASS                                                                \
    real seen = 0;                                                                \
    UNROLLED_PASS for (index_t step = begin + member; step < end; step += team) { \
        index_t at[OPERANDS];                                                     \
        EACH_OPERAND at[o] = row_at[o];                                           \
        advance(at, table->loops + KEPT_RANK, REDUCED_RANK, step);                \
        seen++;
#define END_PASS }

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
#define MERGE(state, REDUCER) {                                                                                      \
        local REDUCER##_State *slots = (local REDUCER##_State *)shared + get_local_id(0);                            \
        UNROLLED for (int lane = ROW_LANES; lane < LANES; lane++) state[0] = REDUCER##_merge(state[0], state[lane]); \
        EACH_ROW_LANE slots[lane * GROUP] = state[lane];                                                             \
        barrier(CLK_LOCAL_MEM_FENCE);                                                                                \
        for (uint gap = team / 2; gap; gap /= 2) {                                                                   \
            if (member < gap) EACH_ROW_LANE                                                                          \
                slots[lane * GROUP] = REDUCER##_merge(slots[lane * GROUP], slots[lane * GROUP + gap * member_step]); \
            barrier(CLK_LOCAL_MEM_FENCE);                                                                            \
        }                                                                                                            \
        UNROLLED for (int lane = 0; lane < LANES; lane++)                                                            \
            state[lane] = (slots - member * member_step)[lane % ROW_LANES * GROUP];                                  \
        barrier(CLK_LOCAL_MEM_FENCE);                                                                                \
    }
#endif

#define ONCE_A_ROW if (has_row && member == 0)

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void reduce(BUFFERS, TABLE_ARGUMENT) {
    local ulong shared[GROUP * ROW_LANES * STATE_BYTES / 8];

    uint id = get_local_id(0), team = table->team, teams = GROUP / team, member_step = table->member_step;
    uint member = id / member_step & (team - 1);
    index_t group = get_group_id(0), part = group / table->groups_per_part;
    index_t row = (group - part * table->groups_per_part) * teams + (id / (uint)table->row_step & (teams - 1));
    bool has_row = row < table->rows;  // the others only keep the barriers company
    index_t begin = part * table->part_length, end = has_row ? min(begin + table->part_length, table->length) : 0;

    index_t row_at[OPERANDS], *at = row_at;
    EACH_OPERAND at[o] = table->starts[o] + part * table->part_strides[o];
    advance(at, table->loops, KEPT_RANK, has_row ? row : 0);
    BODY
}
