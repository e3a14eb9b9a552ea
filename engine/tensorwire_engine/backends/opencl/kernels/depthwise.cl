// A depthwise convolution, or one with narrow groups, in any direction: a sliding window times another operand, summed.
//
// A work-item holds OUTPUTS neighbouring results along one axis, for LANES channels. At each step it takes TAPS terms
// of every one of them, so it loads each element of the window's row once and uses it for several results. In the
// weights' gradient the outputs are the filter's taps, and the terms are pixels.
//
// The host defines WINDOW and OTHER, the two operands, and INDEX, the coordinate along which the window slides;
// OUTPUT_STEP and TAP_STEP, by which that coordinate moves; IS_INSIDE, the window's bounds check; WIDEN_WINDOW and
// WIDEN_OTHER; RAGGED, whether the last step has fewer than TAPS terms; and RESULT, which stores LANES of `sum`.
// SIZES: tiles, parts, steps, part_length, outputs, taps, index_stride, tap_stride.
// CHANNEL_RANK loops run over the channels, and the next over the outputs and the other kept axes; then come the taps
// and the other reduced axes.

#define EACH(i, count) UNROLLED for (int i = 0; i < (count); i++)
#define LOWEST (TAP_STEP < 0 ? (TAPS - 1) * TAP_STEP : 0)
#define SPAN ((OUTPUTS - 1) * OUTPUT_STEP + (TAPS - 1) * (TAP_STEP < 0 ? -TAP_STEP : TAP_STEP) + 1)
#define OWN_LANES_OF(o) lanes##o
#define WIDENED_LANES(to, o, WIDEN, is_inside) {                                  \
        GATHER(o, loaded, is_inside, 0)                                           \
        EACH(lane, LANES) to[lane] = WIDEN(loaded.items[lane % OWN_LANES_OF(o)]); \
    }

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void depthwise(BUFFERS, TABLE_ARGUMENT) {
    MOVE_TO_BASES
    index_t part = (index_t)get_global_id(0) / table->tiles, tile = (index_t)get_global_id(0) - part * table->tiles;
    if (part >= table->parts) return;
    index_t tile_at[OPERANDS];
    EACH_OPERAND tile_at[o] = table->starts[o] + part * table->part_strides[o];
    advance(tile_at, table->loops, KEPT_RANK, tile);

    float sums[OUTPUTS][LANES];
    EACH(output, OUTPUTS) EACH(lane, LANES) sums[output][lane] = 0;
    index_t begin = part * table->part_length, end = min(begin + table->part_length, table->steps);
    _Pragma("unroll 1") for (index_t step = begin; step < end; step++) {
        index_t step_at[OPERANDS], at[OPERANDS];
        EACH_OPERAND step_at[o] = tile_at[o];
        advance(step_at, table->loops + KEPT_RANK, REDUCED_RANK, step);
        EACH_OPERAND at[o] = step_at[o];
        index_t first_tap = RAGGED ? remainder_of(step, table->loops + KEPT_RANK) * TAPS : 0;

        float window[SPAN][LANES], other[TAPS][LANES];
        bool is_inside[SPAN];
        EACH(i, SPAN) {
            at[INDEX] = step_at[INDEX] + (i + LOWEST);
            at[WINDOW] = step_at[WINDOW] + (i + LOWEST) * table->index_stride;
            is_inside[i] = IS_INSIDE;
            WIDENED_LANES(window[i], WINDOW, WIDEN_WINDOW, is_inside[i])
        }
        EACH(tap, TAPS) {
            at[OTHER] = step_at[OTHER] + tap * table->tap_stride;
            WIDENED_LANES(other[tap], OTHER, WIDEN_OTHER, !RAGGED || first_tap + tap < table->taps)
        }
        // Terms in the padding or past the end are skipped: as zeros, they would turn an infinite factor into NaN.
        EACH(tap, TAPS) if (!RAGGED || first_tap + tap < table->taps) EACH(output, OUTPUTS) {
            int i = output * OUTPUT_STEP + tap * TAP_STEP - LOWEST;
            if (is_inside[i]) EACH(lane, LANES)
                sums[output][lane] = fma(window[i][lane], other[tap][lane], sums[output][lane]);
        }
    }

    EACH(i, CHANNEL_RANK) tile = quotient(tile, table->loops + i);
    index_t first_output = remainder_of(tile, table->loops + CHANNEL_RANK) * OUTPUTS;
    EACH(output, OUTPUTS) if (first_output + output < table->outputs) {
        index_t at[OPERANDS];
        EACH_OPERAND at[o] = tile_at[o] + output * table->line_strides[o];
        float *sum = sums[output];
        RESULT
    }
}
