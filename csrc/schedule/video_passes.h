// The small kernels that run before sliding_tile's main one. Each call enqueues one of them.
#pragma once

#include "workspace.h"

namespace attn {

// Fills `table` if the heads' windows differ. They travel as kernel arguments, which a CUDA graph
// keeps. It would not keep the source of a copy.
Windows windows_on_device(const AttnCall& call, Extent* table);

template <class Layout>
void make_plans(const AttnCall& call, const RaggedPlanner<Layout>& planner, UnitPlan* plans);

// Fills the workspace's copies of the visited tensors, if it has any.
void pack(const AttnCall& call, const Workspace& workspace, const PackedLayout& layout);

}  // namespace attn
