// Each direction compiles on its own.
#pragma once

#include "api.h"

namespace attn {

void forward(const AttnCall& call);
void backward(const AttnCall& call);

}  // namespace attn
