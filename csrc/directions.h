// Each direction compiles on its own.
#pragma once

#include "api.h"

namespace attn {

void forward(const AttnCall& call);
void backward(const AttnCall& call);
// For block_sparse, whose lists are in the workspace. It runs only if Counters::too_sparse is set.
void forward_if_too_sparse(const AttnCall& call);

namespace eight_bit {
int64_t workspace_bytes(const AttnCall& call);
void forward(const AttnCall& call);
}  // namespace eight_bit

namespace floyd {
void forward(const AttnFloydCall& call);
void backward(const AttnFloydCall& call);
}  // namespace floyd

}  // namespace attn
