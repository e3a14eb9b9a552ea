// Non-maximum suppression. A work-group visits the boxes of one row in order. It keeps the next that is still a
// candidate, and then all its items strike out the later boxes that overlap that one.

#pragma OPENCL FP_CONTRACT OFF

typedef struct {
    ulong candidates, corners, threshold, kept;  // where each starts in its buffer
    ulong length, most;
} Table;

bool overlap(global const value_t *a, global const value_t *b, value_t threshold) {
    if (!(a[0] < b[2] && b[0] < a[2] && a[1] < b[3] && b[1] < a[3])) return false;
    value_t width = fmin(a[2], b[2]) - fmax(a[0], b[0]), height = fmin(a[3], b[3]) - fmax(a[1], b[1]);
    value_t shared = width * height, both = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]);
    return width > 0 && height > 0 && shared / (both - shared) > threshold;
}

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void suppress(global long *candidates, global const value_t *corners, global const value_t *threshold,
              global long *kept, constant Table *table) {
    ulong row = get_group_id(0), item = get_local_id(0), length = table->length, most = table->most;
    candidates += table->candidates + row * length;
    corners += table->corners + row * length * 4;
    kept += table->kept + row * most;
    value_t limit = threshold[table->threshold + row];

    ulong count = 0, place = 0;
    while (place < length && candidates[place] < 0) place++;
    while (place < length && count < most) {
        if (item == 0) kept[count] = candidates[place];
        for (ulong later = place + 1 + item; later < length; later += GROUP)
            if (candidates[later] >= 0 && overlap(corners + 4 * place, corners + 4 * later, limit))
                candidates[later] = -1;
        barrier(CLK_GLOBAL_MEM_FENCE);
        count++;
        do place++;
        while (place < length && candidates[place] < 0);
    }
    for (ulong rest = count + item; rest < most; rest += GROUP) kept[rest] = -1;
}
