// Running sums along the middle axis of [rows, length, width]. A team of work-items sums one piece of a line, each
// member ITEMS values of it. A line of several pieces takes two launches: one stores each piece's total, and, when
// those have been scanned in their turn, another adds them in. The order of every sum follows from the table alone.
//
// The host defines ITEMS, value_t, HAS_KEYS and COMBINE, which adds unless the scan takes a product or an extreme. Keys
// are sorted, so two places are in one run if their keys are equal.

typedef struct {
    ulong values, sums, totals, keys;  // where each starts in its buffer
    ulong rows, length, width, pieces;
    ulong team, columns;         // a team's members are `columns` work-items apart
    ulong key_length, key_step;  // a value that is a total has the last key of the `key_step` that it covers
    ulong stores_totals;
} Table;

#define EACH_ITEM _Pragma("unroll") for (int i = 0; i < ITEMS; i++)
#define KEY(place) (HAS_KEYS ? keys[min(((place) + 1) * table->key_step, table->key_length) - 1] : 0)

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void scan(global const value_t *values, global value_t *sums, global value_t *totals, global const long *keys,
          constant Table *table) {
    local value_t team_sums[GROUP];
    local long team_keys[GROUP];

    uint id = get_local_id(0), team = table->team, columns = table->columns, member = id / columns & (team - 1);
    ulong length = table->length, width = table->width;
    ulong job = get_group_id(0) * (GROUP / team) + id / (columns * team) * columns + (id & (columns - 1));
    bool has_job = job < table->rows * table->pieces * width;  // spare teams must still reach the barriers
    ulong strip = has_job ? job / width : 0, column = job - strip * width;
    ulong row = strip / table->pieces, piece = strip - row * table->pieces;
    ulong piece_start = piece * team * ITEMS, first = piece_start + member * ITEMS, end = has_job ? length : 0;
    ulong at = (row * length + first) * width + column;
    keys += table->keys + row * table->key_length;

    value_t own[ITEMS], sum = 0;
    long own_keys[ITEMS], key = KEY(first);
    EACH_ITEM {
        own_keys[i] = KEY(first + i);
        value_t value = first + i < end ? values[table->values + at + i * width] : 0;  // no result reads past the end
        own[i] = sum = i && own_keys[i] == key ? COMBINE(sum, value) : value;
        key = own_keys[i];
    }

    team_sums[id] = sum;
    team_keys[id] = key;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint gap = 1; gap < team; gap *= 2) {
        uint other = member >= gap ? id - gap * columns : id;
        value_t earlier = team_sums[other];
        if (other != id && team_keys[other] == key) sum = COMBINE(sum, earlier);
        barrier(CLK_LOCAL_MEM_FENCE);
        team_sums[id] = sum;
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    if (table->stores_totals) {
        if (has_job && member == team - 1) totals[table->totals + job] = sum;
    } else {
        value_t of_members = member ? team_sums[id - columns] : 0;
        value_t of_pieces = piece ? totals[table->totals + job - width] : 0;
        long members_key = member ? team_keys[id - columns] : 0, pieces_key = piece ? KEY(piece_start - 1) : 0;
        EACH_ITEM if (first + i < end) {
            value_t in_piece = member && own_keys[i] == members_key ? COMBINE(own[i], of_members) : own[i];
            bool continues = piece && own_keys[i] == pieces_key;
            sums[table->sums + at + i * width] = continues ? COMBINE(in_piece, of_pieces) : in_piece;
        }
    }
}
