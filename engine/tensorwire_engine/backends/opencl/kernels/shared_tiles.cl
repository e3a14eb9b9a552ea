// The layout of tensor cores' operands in local memory, and of their sums in registers.

// A shared tile is a stack of panels, each of `rows` rows of 128 bytes. Its rows follow m or n and its bytes
// follow k, or the reverse if it is transposed. Only 16-bit elements can be transposed.
typedef struct {
    local uchar *start;
    uint rows;
    bool transposed;
} SharedTile;

// A chunk is 16 bytes. The XOR spreads a column of chunks over all the banks.
INLINE local uchar *chunk_at(SharedTile tile, uint row, uint chunk) {
    return tile.start + (chunk / 8 * tile.rows + row) * 128 + (chunk ^ row) % 8 * 16;
}

// Where a work-item's `fetch`-th copy lands. Eight neighbouring work-items copy one row of a panel.
#define FETCHED_CHUNK(tile, fetch) (chunk_at(tile, id / 8, id % 8) + (fetch) * GROUP * 16)

// The part of a shared tile that starts at row 64 * `band` of m.
INLINE SharedTile from_band(SharedTile tile, uint band) {
    tile.start += band * (tile.transposed ? tile.rows : 64) * 128;
    return tile;
}

// A warp group (four warps) sums a band of 64 rows. Each work-item holds two adjacent columns of every 8, in two rows.
// ROW_OF and COLUMN_OF give the place of its i-th sum.
#define WARP_GROUP 128
#define WARP_ROW ((uint)get_local_id(0) / 32 % 4 * 16)
#define ROW_OF(i) (WARP_ROW + (uint)get_local_id(0) % 32 / 4 + (i) / 2 % 2 * 8)
#define COLUMN_OF(i) ((i) / 4 * 8 + (uint)get_local_id(0) % 4 * 2 + (i) % 2)
#define EACH(i, count) UNROLLED for (int i = 0; i < (count); i++)
