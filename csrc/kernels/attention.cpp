// Scaled dot-product attention, a block of queries at a time. Scores and weights stay in float32
// and in the cache, and backward computes them again from the inputs.
#include "kernels/attention.h"
#include "kernels/tiles.h"

namespace halfwise::HALFWISE_TARGET {
namespace {

constexpr int64_t kBlock = 8 * kTileRows;
// Queries in a forward task: enough to pay for packing the keys.
constexpr int64_t kChunk = 10 * kBlock;
constexpr float kMinusInfinity = -__builtin_inff();
// Smaller weights cannot show in a result, and their products would be slow subnormals.
constexpr float kLeastWeight = 1e-30f;

// One head of one tensor.
template <class T>
struct Rows {
  T* first;
  int64_t stride;

  Rows(const Heads& heads, int64_t batch, int64_t head)
      : first(heads.data ? static_cast<T*>(heads.data) + batch * heads.batch_stride +
                               head * heads.head_stride
                         : nullptr),
        stride(heads.row_stride) {}
  T* row(int64_t i) const { return first + i * stride; }
};

// How many keys the queries before `end` can see.
int64_t seen_by(const Attention& problem, int64_t end) {
  return problem.causal ? min(end, problem.keys) : problem.keys;
}

template <bool kPairs, class T>
void load_block(const Rows<T>& from, int64_t first, int64_t rows, int64_t width, Sums to) {
  for (int64_t i = 0; i < rows; ++i) to_words<kPairs>(from.row(first + i), width, to.row(i));
}

template <class T>
void store_row(const float* from, float factor, int64_t width, T* to) {
  for_each_vector(0, width, [=](int64_t j, int n) { store(to + j, load(from + j) * factor, n); });
}

// Turns `width` scores, of which `seen` count, into exponentials. Returns one over their sum, or
// zero if all are masked.
template <class T>
[[gnu::flatten]] float exponentiate(float* scores, int64_t seen, int64_t width, float scale,
                                    const T* mask) {
  Floats peaks = splat(kMinusInfinity);
  for_each_vector(0, seen, [&](int64_t j, int n) {
    Floats x = multiply_add(load(scores + j), splat(scale), mask ? load(mask + j, n) : Floats{});
    if (n < kLanes) x = lane_numbers() < n ? x : splat(kMinusInfinity);
    store(scores + j, x);
    peaks = larger(x, peaks);
  });
  float peak = largest_lane(peaks);
  if (peak == kMinusInfinity) peak = 0;
  Floats totals{};
  for_each_place(0, padded(seen), [&](auto at) {
    const auto e = exp_nonpositive(load(scores, at.whole()) - peak);
    at.write(e, [&](int64_t j, int, Floats x) {
      totals += x;
      store(scores + j, x < kLeastWeight ? Floats{} : x);
    });
  });
  for (int64_t j = padded(seen); j < width; j += kLanes) store(scores + j, Floats{});
  const float total = add_lanes(totals);
  return total == 0 ? 0 : 1 / total;
}

void drop(float* __restrict values, const uint8_t* __restrict keep, int64_t count) {
  for (int64_t j = 0; j < count; ++j) values[j] *= float(int32_t(keep[j]));
}

// Turns a row's exponentials into its weights after dropout, and their gradients into those of
// the unscaled scores.
[[gnu::flatten]] void differentiate(const Attention& problem, float* weights, float* grads,
                                    float inverse, int64_t width, const uint8_t* keep) {
  if (keep) drop(grads, keep, width);
  Floats sums{};
  for (int64_t j = 0; j < width; j += kLanes) {
    sums = multiply_add(load(weights + j), load(grads + j), sums);
  }
  const float mean = add_lanes(sums) * inverse, factor = inverse * problem.keep_scale;
  const float scale = problem.scale;
  for (int64_t j = 0; j < width; j += kLanes) {
    const Floats weight = load(weights + j) * factor;
    store(grads + j, weight * (load(grads + j) - mean) * scale);
    store(weights + j, weight);
  }
  if (keep) drop(weights, keep, width);
}

int threads_for_attention(const Attention& problem, int threads) {
  return threads_for(4.0 * problem.batch * problem.heads * problem.queries * problem.keys, threads);
}

template <class T, bool kPairs>
void forward(const Attention& problem, const Heads& out, int threads) {
  struct Scratch {
    Right keys, values;
    Sums queries, scores, results;
  };
  const int64_t width = problem.width, value_width = problem.value_width;
  const int64_t depth = words_for<kPairs>(width), chunks = divide_up(problem.queries, kChunk);
  const auto lay_out = [&](Room& room) {
    return Scratch{room.right(depth, problem.keys), room.right(problem.keys, value_width),
                   room.sums(kBlock, depth), room.sums(kBlock, problem.keys),
                   room.sums(kBlock, value_width)};
  };
  const auto run = [&](const Scratch& s, int64_t task) {
    const int64_t batch = task / chunks / problem.heads, head = task / chunks % problem.heads;
    const int64_t shared = head / (problem.heads / problem.key_heads);
    const Rows<T> query(problem.query, batch, head), result(out, batch, head);
    const Rows<T> key(problem.key, batch, shared), value(problem.value, batch, shared);
    const Rows<T> mask(problem.mask, batch, head);
    const Rows<uint8_t> keep(problem.keep, batch, head);
    const int64_t begin = task % chunks * kChunk, end = min(begin + kChunk, problem.queries);
    pack_columns<kPairs>(key.first, key.stride, width, seen_by(problem, end), s.keys);
    pack_rows<false>(value.first, value.stride, seen_by(problem, end), value_width, s.values);
    for (int64_t first = begin; first < end; first += kBlock) {
      const int64_t rows = min(kBlock, end - first), keys = seen_by(problem, first + rows);
      load_block<kPairs>(query, first, rows, width, s.queries);
      multiply<kPairs>(s.queries.as_left(), s.keys, rows, depth, keys, s.scores);
      float inverses[kBlock];
      for (int64_t i = 0; i < rows; ++i) {
        inverses[i] = exponentiate(s.scores.row(i), seen_by(problem, first + i + 1), keys,
                                   problem.scale, mask.first ? mask.row(first + i) : nullptr);
        if (keep.first) drop(s.scores.row(i), keep.row(first + i), keys);
      }
      multiply<false>(s.scores.as_left(), s.values, rows, keys, value_width, s.results);
      for (int64_t i = 0; i < rows; ++i) {
        const float factor = inverses[i] * problem.keep_scale;
        store_row(s.results.row(i), factor, value_width, result.row(first + i));
      }
    }
  };
  parallel_with_room(problem.batch * problem.heads * chunks, threads, lay_out, run);
}

// A task is one head of the keys, so that one thread sums all of its gradient.
template <class T, bool kPairs>
void backward(const Attention& problem, const Heads& grad, const AttentionGrads& out, int threads) {
  struct Scratch {
    Right key_columns, value_columns, key_rows, block_rows;
    Sums block, weights, score_grads, key_grads, value_grads;
  };
  const int64_t width = problem.width, value_width = problem.value_width;
  const int64_t depth = words_for<kPairs>(width), value_depth = words_for<kPairs>(value_width);
  const int64_t all = problem.keys, widest = max(width, value_width);
  const auto lay_out = [&](Room& room) {
    return Scratch{
        room.right(depth, all),     room.right(value_depth, all), room.right(all, width),
        room.right(kBlock, widest), room.sums(kBlock, widest),    room.sums(kBlock, all),
        room.sums(kBlock, all),     room.sums(all, width),        room.sums(all, value_width)};
  };
  const auto run_head = [&](const Scratch& s, int64_t batch, int64_t head) {
    const Rows<T> query(problem.query, batch, head), mask(problem.mask, batch, head);
    const Rows<T> result_grad(grad, batch, head), query_grad(out.query, batch, head);
    const Rows<uint8_t> keep(problem.keep, batch, head);
    for (int64_t first = 0; first < problem.queries; first += kBlock) {
      const int64_t rows = min(kBlock, problem.queries - first);
      const int64_t keys = seen_by(problem, first + rows);
      load_block<kPairs>(query, first, rows, width, s.block);
      multiply<kPairs>(s.block.as_left(), s.key_columns, rows, depth, keys, s.weights);
      load_block<kPairs>(result_grad, first, rows, value_width, s.block);
      multiply<kPairs>(s.block.as_left(), s.value_columns, rows, value_depth, keys, s.score_grads);
      for (int64_t i = 0; i < rows; ++i) {
        const float inverse =
            exponentiate(s.weights.row(i), seen_by(problem, first + i + 1), keys, problem.scale,
                         mask.first ? mask.row(first + i) : nullptr);
        differentiate(problem, s.weights.row(i), s.score_grads.row(i), inverse, keys,
                      keep.first ? keep.row(first + i) : nullptr);
      }
      multiply<false>(s.score_grads.as_left(), s.key_rows, rows, keys, width, s.block);
      for (int64_t i = 0; i < rows; ++i) convert(s.block.row(i), query_grad.row(first + i), width);
      pack_rows<false>(query.row(first), query.stride, rows, width, s.block_rows);
      multiply<false>(s.score_grads.transposed(), s.block_rows, keys, rows, width, s.key_grads,
                      true);
      pack_rows<false>(result_grad.row(first), result_grad.stride, rows, value_width, s.block_rows);
      multiply<false>(s.weights.transposed(), s.block_rows, keys, rows, value_width, s.value_grads,
                      true);
    }
  };
  const auto run = [&](const Scratch& s, int64_t task) {
    const int64_t batch = task / problem.key_heads, shared = task % problem.key_heads;
    const Rows<T> key(problem.key, batch, shared), value(problem.value, batch, shared);
    pack_columns<kPairs>(key.first, key.stride, width, all, s.key_columns);
    pack_columns<kPairs>(value.first, value.stride, value_width, all, s.value_columns);
    pack_rows<false>(key.first, key.stride, all, width, s.key_rows);
    s.key_grads.clear(all);
    s.value_grads.clear(all);
    const int64_t group = problem.heads / problem.key_heads;
    for (int64_t i = 0; i < group; ++i) run_head(s, batch, shared * group + i);
    const Rows<T> key_grad(out.key, batch, shared), value_grad(out.value, batch, shared);
    for (int64_t j = 0; j < all; ++j) {
      convert(s.key_grads.row(j), key_grad.row(j), width);
      convert(s.value_grads.row(j), value_grad.row(j), value_width);
    }
  };
  parallel_with_room(problem.batch * problem.key_heads, threads, lay_out, run);
}

}  // namespace

void attention_forward(const Attention& problem, const Heads& out, int threads) {
  threads = threads_for_attention(problem, threads);
  with_words(problem.type, [&](auto half, auto pairs) {
    forward<decltype(half), decltype(pairs)::value>(problem, out, threads);
  });
}

void attention_backward(const Attention& problem, const Heads& grad, const AttentionGrads& out,
                        int threads) {
  threads = threads_for_attention(problem, threads);
  with_words(problem.type, [&](auto half, auto pairs) {
    backward<decltype(half), decltype(pairs)::value>(problem, grad, out, threads);
  });
}

}  // namespace halfwise::HALFWISE_TARGET
