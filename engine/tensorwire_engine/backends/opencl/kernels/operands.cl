// How a work-item finds and moves its elements of each operand. Sizes and strides come from a table, never from source.
//
// A work-item handles a tile of LINES x LANES elements. Its lanes follow the innermost loop, its lines one other.
// Offsets wrap around and are read as signed, so that strides may be negative.
// The host defines index_t, signed_index_t, OPERANDS, NUMBERS, SIZES, LOOPS, TABLE_BY_VALUE, LINES, LANES and
// EACH_ELEMENT.

typedef struct {
    index_t extent, multiplier, shift;
    index_t strides[OPERANDS];
} Loop;

typedef struct {
    long bases[OPERANDS];      // from a buffer's start to the operand; every kernel begins with MOVE_TO_BASES
    index_t numbers[NUMBERS];  // the formula's parameters, 32 bits in each, and the axes of its gathers
    index_t starts[OPERANDS], line_strides[OPERANDS], lane_strides[OPERANDS], part_strides[OPERANDS];
    index_t SIZES;             // the skeleton's own
    Loop loops[LOOPS];         // innermost first; a buffer ends with the last one in use
} Table;

// A by-value argument is faster to read than a buffer, but only at offsets that the compiler knows.
#if TABLE_BY_VALUE
#define IN_TABLE const
#define TABLE_ARGUMENT const Table given_table
#define table (&given_table)
#define EACH_LOOP UNROLLED for
#else
#define IN_TABLE constant
#define TABLE_ARGUMENT constant Table *table
#define EACH_LOOP for
#endif

#define WHOLE_PARAMETER(i) as_long((ulong)table->numbers[i + 1] << 32 | table->numbers[i])
#if IS_DOUBLE
#define REAL_PARAMETER(i) as_double(WHOLE_PARAMETER(i))
#else
#define REAL_PARAMETER(i) as_float((uint)table->numbers[i])
#endif
#define EACH_OPERAND UNROLLED for (int o = 0; o < OPERANDS; o++)

// EACH_ELEMENT repeats this for every element. A compiler would unroll a loop too late to keep the tiles in registers.
#define ELEMENT(LINE, LANE, FORMULAS) { enum { line = LINE, lane = LANE }; FORMULAS }

INLINE index_t quotient(index_t index, IN_TABLE Loop *loop) {
    if (sizeof(index_t) == 8) return index / loop->extent;
    return (mul_hi(index, loop->multiplier) + index) >> loop->shift;  // exact below 2^31
}

INLINE index_t remainder_of(index_t index, IN_TABLE Loop *loop) { return index - quotient(index, loop) * loop->extent; }

// Moves every operand's offset to the `index`-th point of these loops.
INLINE_LOOP void advance(index_t *at, IN_TABLE Loop *loops, int count, index_t index) {
    EACH_LOOP (int i = 0; i < count; i++) {
        index_t outer = i + 1 < count ? quotient(index, loops + i) : 0, own = index - outer * loops[i].extent;
        EACH_OPERAND at[o] += own * loops[i].strides[o];
        index = outer;
    }
}

// Operand o holds OWN_LINES x OWN_LANES distinct elements of the tile: 1 where it broadcasts. It is loaded and stored
// in vectors of type WORD, which run along the lanes, or along the lines if TRANSPOSED. That costs only registers.
#define OPERAND(o, ITEM_TYPE, WORD, OWN_LINES, OWN_LANES, TRANSPOSED)                            \
    enum { lines##o = OWN_LINES, lanes##o = OWN_LANES, transposed##o = TRANSPOSED };             \
    enum { run##o = sizeof(WORD) / sizeof(ITEM_TYPE), words##o = lines##o * lanes##o / run##o }; \
    typedef WORD Word##o;                                                                        \
    typedef union { WORD words[words##o]; ITEM_TYPE items[lines##o * lanes##o]; } Tile##o;

#define POINTER(o, offset) (buffer##o + (signed_index_t)(offset))
#define OFFSET(o, line, lane) (at[o] + (line) * table->line_strides[o] + (lane) * table->lane_strides[o])
#define ITEM_OFFSET(o, item) \
    (transposed##o ? OFFSET(o, item % lines##o, item / lines##o) : OFFSET(o, item / lanes##o, item % lanes##o))
#define EACH_WORD(o) UNROLLED for (int item = 0; item < words##o * run##o; item += run##o)

#define SLOT(o) \
    (transposed##o ? lane % lanes##o * lines##o + line % lines##o : line % lines##o * lanes##o + lane % lanes##o)
#define ITEM(o) tile##o.items[SLOT(o)]
#define BLANK(o) Tile##o tile##o;
#define LOAD(o) \
    BLANK(o) EACH_WORD(o) tile##o.words[item / run##o] = *(global const Word##o *)POINTER(o, ITEM_OFFSET(o, item));
#define STORE_TILE(o) EACH_WORD(o) *(global Word##o *)POINTER(o, ITEM_OFFSET(o, item)) = tile##o.words[item / run##o];
#define STORE STORE_TILE

// A gather whose indices are the same all over the tile.
#define GATHER(o, tile, is_inside, moves) \
    Tile##o tile = {0};                   \
    if (is_inside) EACH_WORD(o)           \
        tile.words[item / run##o] = *(global const Word##o *)POINTER(o, ITEM_OFFSET(o, item) + moves);

// An operand with no buffer: its offset is its value.
#define POSITION(o) (signed_index_t)ITEM_OFFSET(o, SLOT(o))

// Where lanes count on from a multiple of 4, four neighbours name the same run of Philox, which is computed once.
#define PHILOX_AT(o, seed, offset)                                                                              \
    (run##o % 4 == 0 && !transposed##o ? philox_word(ITEM_OFFSET(o, (SLOT(o) & ~3)), SLOT(o) % 4, seed, offset) \
                                   : philox(POSITION(o), seed, offset))

// Indices nearly always fit 32 bits, where a GPU divides several times faster.
#define QUOTIENT(a, b) (((a) | (b)) >> 32 ? (a) / (b) : (long)((uint)(a) / (uint)(b)))
