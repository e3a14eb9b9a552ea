// The last of each run of equal keys notes its place. Keys are sorted, so no slot has two writers.

typedef struct {
    ulong keys, ends;  // where each starts in its buffer
    ulong rows, length, slots;
} Table;

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void locate(global const long *keys, global long *ends, constant Table *table) {
    ulong item = get_global_id(0), length = table->length;
    if (item >= table->rows * length) return;

    ulong row = item / length, place = item - row * length;
    keys += table->keys + item;
    ulong key = keys[0];  // as unsigned, a negative key is too large
    if (key < table->slots && (place + 1 == length || keys[1] != keys[0]))
        ends[table->ends + row * table->slots + key] = place;
}
