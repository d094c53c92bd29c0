// Each direction compiles on its own.
#pragma once

#include "api.h"

namespace attn {

void forward(const AttnCall& call);
void backward(const AttnCall& call);

namespace floyd {
void forward(const AttnFloydCall& call);
void backward(const AttnFloydCall& call);
}  // namespace floyd

}  // namespace attn
