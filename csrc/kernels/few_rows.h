// The product of a few rows and a large half matrix, as in generating a token.
#pragma once

#include "kernels.h"

namespace halfwise {

// The weight is (columns, depth) if `by_columns`, and else (depth, columns). The bias, which may be
// null, and the result have its type.
struct FewRowsWeight {
  Type type;
  const void *data, *bias;
  int64_t depth, columns;
  bool by_columns;
};

// `rows` is dense, and a whole number of rows. If it is float32, it is first rounded to half.
HALFWISE_KERNEL(few_rows, const Span& rows, const FewRowsWeight& weight, void* out, int threads);

}  // namespace halfwise
