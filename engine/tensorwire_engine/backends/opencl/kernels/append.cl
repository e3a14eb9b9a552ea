// Writes tokens' keys and values into a paged cache. `before` and `after` may be the same memory.
//
// A work-group owns every OWNERS-th slot, and each of its work-items the same words of all those slots. So no word has
// two writers, and the later of two tokens wins. The host defines word_t and OWNERS.

typedef struct {
    ulong key, value, slots, before, after;  // where each starts in its buffer, in bytes
    ulong tokens, key_pitch, value_pitch;    // the pitches are in words
    ulong capacity, page_size, heads, width; // the width is in words
} Table;

#define WORDS(name) ((global word_t *)(name + table->name))
#define EACH_WORD for (ulong word = id; word < 2 * half_words; word += GROUP)
#define PLACE(slot) \
    (((slot / page_size * 2 * table->heads + word / width) * page_size + slot % page_size) * width + word % width)

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void append(global uchar *key, global uchar *value, global uchar *slots, global uchar *before, global uchar *after,
            const Table sizes) {
    const Table *table = &sizes;
    local uint found[GROUP], is_owned[GROUP / 32];
    uint id = get_local_id(0), owner = get_group_id(0), capacity = table->capacity, page_size = table->page_size;
    ulong width = table->width, half_words = table->heads * width;

    if (WORDS(before) != WORDS(after))
        for (uint slot = owner; slot < capacity; slot += OWNERS)
            EACH_WORD WORDS(after)[PLACE(slot)] = WORDS(before)[PLACE(slot)];

    // The work-items look at a token each, and then copy the owned ones together, in order.
    for (ulong first = 0; first < table->tokens; first += GROUP) {
        if (id < GROUP / 32) is_owned[id] = 0;
        barrier(CLK_LOCAL_MEM_FENCE);
        // As unsigned, a negative slot is too large.
        found[id] = first + id < table->tokens ? ((global uint *)(slots + table->slots))[first + id] : capacity;
        if (found[id] < capacity && found[id] % OWNERS == owner) atomic_or(is_owned + id / 32, 0x80000000u >> id % 32);
        barrier(CLK_LOCAL_MEM_FENCE);
        for (uint run = 0; run < GROUP / 32; run++)
            for (uint bits = is_owned[run]; bits; bits ^= 0x80000000u >> clz(bits)) {
                uint index = 32 * run + clz(bits), slot = found[index];
                global word_t *keys = WORDS(key) + (first + index) * table->key_pitch;
                global word_t *values = WORDS(value) + (first + index) * table->value_pitch;
                EACH_WORD WORDS(after)[PLACE(slot)] = word < half_words ? keys[word] : values[word - half_words];
            }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
}
