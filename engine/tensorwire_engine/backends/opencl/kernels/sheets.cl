// How tensor cores want their factors in local memory, and where they leave their sums.

// A sheet is a stack of panels, each of `rows` rows of 128 bytes. Its rows follow m or n and its bytes k, or the other
// way round if it is turned. Only 16-bit elements can be turned.
typedef struct {
    local uchar *start;
    uint rows;
    bool turned;
} Sheet;

// A chunk is 16 bytes. The XOR spreads a column of chunks over all the banks.
INLINE local uchar *chunk_at(Sheet sheet, uint row, uint chunk) {
    return sheet.start + (chunk / 8 * sheet.rows + row) * 128 + (chunk ^ row) % 8 * 16;
}

// Eight neighbours fetch a row of a panel, and a work-group fills the sheet from its start.
#define FETCHED_CHUNK(sheet, fetch) (chunk_at(sheet, id / 8, id % 8) + (fetch) * GROUP * 16)

// The same sheet from its `band`-th 64 rows of m on.
INLINE Sheet from_band(Sheet sheet, uint band) {
    sheet.start += band * (sheet.turned ? sheet.rows : 64) * 128;
    return sheet;
}

// Four warps, a crew, sum a band of 64 rows. Each work-item holds two neighbours of every 8 columns, in two rows.
#define CREW 128
#define WARP_ROW ((uint)get_local_id(0) / 32 % 4 * 16)
#define ROW_OF(i) (WARP_ROW + (uint)get_local_id(0) % 32 / 4 + (i) / 2 % 2 * 8)
#define COLUMN_OF(i) ((i) / 4 * 8 + (uint)get_local_id(0) % 4 * 2 + (i) % 2)
#define EACH(i, count) UNROLLED for (int i = 0; i < (count); i++)
