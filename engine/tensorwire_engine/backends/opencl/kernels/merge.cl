// One round of a stable merge sort. Each work-item finds the place of one key by searching the neighbouring runs.
// A row holds sorted runs of `run` keys, of which the last may be shorter. `ways` of them become one of `merged_run`.

typedef struct {
    ulong keys, origins, merged_keys, merged_origins;  // where each starts in its buffer
    ulong rows, length, run, ways, merged_length, merged_run;
    ulong is_first;  // there are no origins yet: each key is where it was
} Table;

// How many keys of a sorted run come before `key`.
static ulong preceding(global const long *run, ulong count, long key, bool equals_precede) {
    ulong low = 0, high = count;
    while (low < high) {
        ulong middle = (low + high) / 2;
        long other = run[middle];
        bool precedes = (other < key) | (equals_precede & (other == key));
        low = precedes ? middle + 1 : low;
        high = precedes ? high : middle;
    }
    return low;
}

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void merge(global const long *keys, global const long *origins, global long *merged_keys, global long *merged_origins,
           constant Table *table) {
    ulong item = get_global_id(0), length = table->length, run = table->run, span = run * table->ways;
    if (item >= table->rows * length) return;

    ulong row = item / length, place = item - row * length, merged = place / span;
    ulong end = min(merged * span + span, length), rank = 0;
    keys += table->keys + row * length;
    long key = keys[place];
    for (ulong start = merged * span; start < end && rank < table->merged_run; start += run) {
        bool is_own = place - start < run;
        rank += is_own ? place - start : preceding(keys + start, min(run, end - start), key, start < place);
    }
    if (rank >= table->merged_run) return;

    ulong target = row * table->merged_length + merged * table->merged_run + rank;
    merged_keys[table->merged_keys + target] = key;
    merged_origins[table->merged_origins + target] = table->is_first ? place : origins[table->origins + item];
}
