// The block_sparse schedule: lists of visits, which block_lists.cuh builds from the mask.
#pragma once

#include "schedule/token_layout.h"

namespace attn {

// The parts of a list of units. Softmax does not mind the order of keys, so the units that both
// members meet come first, where they are loaded once; and short units lie together, two to a
// visit.
enum Section { kSharedShort, kSharedWhole, kOwnWhole, kOwnShort, kSections };

struct alignas(16) ListHeader : Visits {
  int first_single, singles_end;  // The visits outside this range take two units.

  // Where a short section has an odd size, its unit next to the whole ones goes alone.
  static ATTN_HOST_DEVICE ListHeader of(const int (&sizes)[kSections]) {
    const int shared = ceil_div(sizes[kSharedShort], 2) + sizes[kSharedWhole];
    const int count = shared + sizes[kOwnWhole] + ceil_div(sizes[kOwnShort], 2);
    return {{count, shared}, sizes[kSharedShort] / 2, count - sizes[kOwnShort] / 2};
  }
};

template <Side kSide>
class BlockSparseSchedule {
 public:
  using Kept = Unit;
  static constexpr bool kPairsShortUnits = kSide == Side::kQueries, kPacked = false;

  struct List : ListHeader {
    const Unit* units;
  };

  // `storage` has room for storage_bytes(call).
  BlockSparseSchedule(const AttnCall& call, void* storage)
      : op_(call.block_sparse),
        kept_{kSide == Side::kQueries ? call.queries : call.keys},
        visited_{kSide == Side::kQueries ? call.keys : call.queries},
        block_shift_(__builtin_ctz(op_.block_size / kUnitTokens)),
        headers_(static_cast<ListHeader*>(storage)) {}

  static int64_t storage_bytes(const AttnCall& call) {
    const BlockSparseSchedule schedule(call, nullptr);
    return schedule.lists() * (sizeof(ListHeader) + schedule.visited_.units() * sizeof(Unit));
  }

  ATTN_HOST_DEVICE const TokenLayout& kept_layout() const { return kept_; }
  ATTN_HOST_DEVICE const TokenLayout& visited_layout() const { return visited_; }
  ATTN_HOST_DEVICE int pairs() const { return ceil_div(kept_.units(), 2); }

  ATTN_HOST_DEVICE Unit kept(int batch, int /*head*/, int pair, int member) const {
    const int index = 2 * pair + member;
    return kSide == Side::kKeys ? key_unit(kept_, batch, index) : kept_.unit(index);
  }

  ATTN_HOST_DEVICE List list(int batch, int head, int pair, int member) const {
    const int64_t slot = slot_of(batch, head, pair, member);
    return {headers_[slot], units_of(slot)};
  }

  ATTN_HOST_DEVICE Visit visit(const List& list, int i) const {
    if (i >= list.count) return {Unit::absent(visited_.tokens)};
    const Unit* units =
        list.units + i + smaller(i, list.first_single) + larger(i - list.singles_end, 0);
    Visit visit{units[0]};
    if (i < list.first_single || i >= list.singles_end) visit.partner = units[1];
    return visit;
  }

  // The rest serves the building of the lists.

  ATTN_HOST_DEVICE int mask_heads() const { return op_.mask_heads; }
  ATTN_HOST_DEVICE int64_t lists() const {
    return int64_t(op_.mask_batch) * op_.mask_heads * pairs() * 2;
  }
  ATTN_HOST_DEVICE int64_t slot_of(int batch, int head, int pair, int member) const {
    const int plane =
        smaller(batch, op_.mask_batch - 1) * op_.mask_heads + smaller(head, op_.mask_heads - 1);
    return (int64_t(plane) * pairs() + pair) * 2 + member;
  }
  ATTN_HOST_DEVICE ListHeader& header_of(int64_t slot) const { return headers_[slot]; }
  ATTN_HOST_DEVICE Unit* units_of(int64_t slot) const {
    return reinterpret_cast<Unit*>(headers_ + lists()) + slot * visited_.units();
  }

  ATTN_HOST_DEVICE Unit candidate(int batch, int index) const {
    return kSide == Side::kQueries ? key_unit(visited_, batch, index) : visited_.unit(index);
  }

  ATTN_HOST_DEVICE bool meets(int batch, int head, Unit kept, Unit candidate) const {
    if (kept.empty() || candidate.empty()) return false;
    const Unit query = kSide == Side::kQueries ? kept : candidate;
    const Unit key = kSide == Side::kQueries ? candidate : kept;
    const int64_t* strides = op_.mask_strides;
    return op_.mask[batch * strides[0] + head * strides[1] + block_of(query.index()) * strides[2] +
                    block_of(key.index()) * strides[3]];
  }

  static ATTN_HOST_DEVICE Section section_of(Unit unit, bool shared) {
    const bool is_short = kPairsShortUnits && unit.pad() >= kHalfUnitTokens;
    return shared ? is_short ? kSharedShort : kSharedWhole : is_short ? kOwnShort : kOwnWhole;
  }

 private:
  ATTN_HOST_DEVICE int block_of(int index) const { return index >> block_shift_; }

  ATTN_HOST_DEVICE Unit key_unit(const TokenLayout& keys, int batch, int index) const {
    if (index >= keys.units()) return Unit::absent(keys.tokens);
    const int block = block_of(index);
    const int size = read_length(op_.kv_block_sizes, batch, block, op_.block_size);
    return Unit::before(smaller(block * op_.block_size + size, keys.tokens), index);
  }

  AttnBlockSparse op_;
  TokenLayout kept_, visited_;
  int block_shift_;
  ListHeader* headers_;
};

}  // namespace attn
