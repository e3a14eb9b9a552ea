// Writes tokens' keys and values into a paged cache. `before` and `after` may be the same memory.
//
// A work-item owns one word of every OWNERS-th slot. So no word has two writers, and the later of two tokens wins.
// The host defines word_t and OWNERS.

typedef struct {
    ulong key, value, slots, before, after;  // where each starts in its buffer, in bytes
    ulong tokens, key_pitch, value_pitch;    // the pitches are in words
    ulong capacity, page_size, heads, width; // the width is in words
} Table;

#define WORDS(name) ((global word_t *)(name + table->name))
#define PLACE(slot) ((((slot) / page_size * 2 * heads + line) * (ulong)page_size + (slot) % page_size) * width + word)

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void append(global uchar *key, global uchar *value, global uchar *slots, global uchar *before, global uchar *after,
            constant Table *table) {
    ulong item = get_global_id(0), heads = table->heads, width = table->width;
    ulong word = item % width, line = item / width % (2 * heads), owner = item / (2 * heads * width);
    uint capacity = table->capacity, page_size = table->page_size;
    if (owner >= OWNERS) return;

    if (WORDS(before) != WORDS(after))
        for (uint slot = owner; slot < capacity; slot += OWNERS) WORDS(after)[PLACE(slot)] = WORDS(before)[PLACE(slot)];

    global word_t *source = line < heads ? WORDS(key) + line * width : WORDS(value) + (line - heads) * width;
    ulong pitch = line < heads ? table->key_pitch : table->value_pitch;
    for (ulong token = 0; token < table->tokens; token++) {
        uint slot = ((global uint *)(slots + table->slots))[token];  // as unsigned, a negative slot is too large
        if (slot % OWNERS == owner && slot < capacity) WORDS(after)[PLACE(slot)] = source[token * pitch + word];
    }
}
