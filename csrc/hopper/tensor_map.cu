#include "hopper/tensor_map.cuh"

#include <array>
#include <numeric>

#include "hopper/launch.cuh"

namespace attn {
namespace {

constexpr int64_t kElementBytes = 2;

// Looked up at run time, so that the library links and loads without a driver.
auto find_encoder() {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault, &found),
        "looking up cuTensorMapEncodeTiled");
  if (!function) throw std::runtime_error("the driver has no cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

struct Axis {
  int64_t size, stride, box;
};

CUtensorMap encode(void* data, int head_size, const std::array<Axis, 4>& axes) {
  static const auto encoder = find_encoder();
  cuuint64_t sizes[5] = {cuuint64_t(head_size)}, strides[4];
  cuuint32_t box[5] = {kPanelColumns}, steps[5] = {1, 1, 1, 1, 1};
  for (int i = 0; i < 4; ++i) {
    sizes[i + 1] = axes[i].size;
    strides[i] = axes[i].stride * kElementBytes;
    box[i + 1] = axes[i].box;
  }
  CUtensorMap map;
  const CUresult status =
      encoder(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, data, sizes, strides, box, steps,
              CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("the driver refused a tensor's address or strides for TMA (error " +
                             std::to_string(status) + ")");
  }
  return map;
}

}  // namespace

TensorMap::TensorMap(const AttnTensor& tensor, const AttnCall& call, int heads,
                     const TokenLayout& layout)
    : boxes{} {
  const int64_t plane_stride = std::gcd(tensor.batch_stride, tensor.head_stride);
  const int64_t per_batch = plane_stride ? tensor.batch_stride / plane_stride : 0;
  const int64_t per_head = plane_stride ? tensor.head_stride / plane_stride : 0;
  const Axis planes{(call.batch - 1) * per_batch + (heads - 1) * per_head + 1, plane_stride, 1};
  if (planes.size > INT32_MAX) {
    throw std::runtime_error("a tensor's batch and head strides are too far apart for TMA");
  }
  batch_planes = int(per_batch);
  head_planes = int(per_head);

  const int64_t row = tensor.token_stride;
  auto encode_runs = [&](int box_rows) {
    return encode(
        tensor.data, call.head_size,
        {Axis{kUnitTokens, row, box_rows}, Axis{layout.tokens, row, 1}, Axis{1, row, 1}, planes});
  };
  runs = encode_runs(kUnitTokens);
  half_runs = encode_runs(kHalfUnitTokens);
  if (layout.boxes) {
    const Extent canvas = layout.canvas(), box = layout.box;
    boxes = encode(static_cast<char*>(tensor.data) + layout.origin * row * kElementBytes,
                   call.head_size,
                   {Axis{canvas.w, row, box.w}, Axis{canvas.h, canvas.w * row, box.h},
                    Axis{canvas.t, canvas.h * canvas.w * row, box.t}, planes});
  }
}

}  // namespace attn
