// Checks and sorts indices. Whatever here can throw is called before any thread starts.
#pragma once

#include "kernels/cross_entropy.h"
#include "kernels/take.h"

namespace halfwise {

enum Mode { kRaise, kClip, kWrap };

// Returns whether every index is in 0..size-1, and so is its own row.
bool all_in_range(const Take& take);

// Writes the row of each index, in 0..size-1, or throws std::out_of_range.
void resolve_rows(const Take& take, int64_t* rows);

// Writes the hits in order of row, then of position, without the padding row's. Returns how many.
int64_t sort_hits(const Take& take, Hit* hits);

// Throws std::out_of_range for a target that is neither a class nor ignored.
void check_targets(const CrossEntropy& problem);

// Turns each hit's position into its source slice, and lists any weights in the hits' order.
// Throws std::out_of_range for a source that is not a slice.
void follow_sources(const Take& take, Hit* hits, int64_t count, float* weights);

}  // namespace halfwise
