// What the convolution and the scan share.

#ifndef EVERLITE_RECURRENT_H_
#define EVERLITE_RECURRENT_H_

#include "context.h"

// Whether the sequences' rows follow one another within the step, and each row follows an earlier one.
static inline int log_parts_fit(const Step *step) {
  int64_t end = 0;
  for (int64_t index = 0; index < step->sequence_count; index++) {
    const LogPart *part = &step->recurrence->parts[index];
    if (part->first_row < end || part->rows < 1 || part->parents[0] != -1) return 0;
    for (int64_t row = 1; row < part->rows; row++) {
      if (part->parents[row] < 0 || part->parents[row] >= row) return 0;
    }
    end = part->first_row + part->rows;
  }
  return end <= step->rows;
}

static inline void clear_rows_of_no_part(const Step *step, const Matrix *output) {
  int64_t end = 0;
  for (int64_t index = 0; index < step->sequence_count; index++) {
    const LogPart *part = &step->recurrence->parts[index];
    fill(output->data, end * output->columns, part->first_row * output->columns, 0);
    end = part->first_row + part->rows;
  }
  fill(output->data, end * output->columns, output->rows * output->columns, 0);
}

// Whether a matrix has the step's rows, and `width` columns from `column` on.
static inline int holds_columns(const Matrix *matrix, const Step *step, int64_t column, int64_t width) {
  return matrix->rows == step->rows && column >= 0 && column + width <= matrix->columns;
}

#endif
