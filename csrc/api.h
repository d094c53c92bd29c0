// The library's C interface. plugins/attn_dispatch_sm90/abi.py mirrors it field by field.
#pragma once

#include <stdint.h>

// Raise it, here and in abi.py, with every change to this file or to what a call means.
#define ATTN_SM90_ABI_VERSION 4

enum { ATTN_FLOAT16 = 0, ATTN_BFLOAT16 = 1 };
enum { ATTN_SLIDING_TILE = 0, ATTN_BLOCK_SPARSE = 1 };
enum { ATTN_FORWARD = 0, ATTN_BACKWARD = 1 };

// [B,H,S,D] with a unit last stride. The address and the other strides, which count elements, are
// multiples of 16 bytes.
typedef struct {
  void* data;
  int64_t batch_stride, head_stride, token_stride;
} AttnTensor;

// [B,N] of int32 or int64, with any strides. `data` is null if the caller gave none.
typedef struct {
  const void* data;
  int64_t element_bytes, batch_stride, stride;
} AttnLengths;

typedef struct {
  int32_t canvas[3], tile[3];  // No side of the tile is longer than the canvas's.
  int32_t raster, text_first;
  const int32_t* windows;  // On the host: [H,3], in tiles, none larger than its axis.
  AttnLengths text_len;
} AttnSlidingTile;

typedef struct {
  int32_t block_size;
  int32_t mask_batch, mask_heads;  // 1 where every batch entry or head has the same keys.
  const uint8_t* mask;
  int64_t mask_strides[4];
  AttnLengths kv_block_sizes;
  // A call in 8 bits runs in 16 if 64 queries make fewer visits of 64 keys than this, on average.
  float fewest_visits_for_8_bits;
} AttnBlockSparse;

typedef struct {
  int32_t op, direction, dtype, head_size;
  int32_t batch, heads, kv_heads, queries, keys;
  int32_t device, multiprocessors;
  float scale;
  AttnSlidingTile sliding_tile;
  AttnBlockSparse block_sparse;
  AttnTensor q, k, v, out;
  float* lse;  // Contiguous [B,H,Sq].
  AttnTensor grad_out, grad_q, grad_k, grad_v;
  const float* grad_lse;  // Like lse, or null.
  void* workspace;        // Uninitialised, aligned to 256 bytes.
  void* stream;
} AttnCall;

// [B,H,N,N',D], aligned as an AttnTensor is. The strides of N and N' are below 2^30.
typedef struct {
  void* data;
  int64_t strides[4];
} AttnPairTensor;

// [B,H,I,K,J]. The strides of I, K and J are below 2^30. `data` is null if the caller gave none.
typedef struct {
  const void* data;
  int64_t strides[5];
} AttnScoreTerm;

// floyd on graphs of at most 64 nodes.
typedef struct {
  int32_t direction, dtype, head_size;
  int32_t batch, heads, rows, columns, pivots;  // B, H, I, K and J.
  int32_t device;
  float scale, softcap;  // A softcap of 0 is none.
  float keep_scale;      // 1 / (1 - dropout_p)
  uint32_t drop_below;   // The dropout threshold.
  const int64_t* seed;   // Null without dropout.
  AttnLengths lengths;
  AttnScoreTerm mask, bias;  // Bytes, and fp32.
  AttnPairTensor q, k_ij, v_ij, k_jk, v_jk, out;
  float *lse, *row_max;  // Contiguous [B,H,I,K]. The second may be null.
  AttnPairTensor grad_out, grad_q, grad_k_ij, grad_v_ij, grad_k_jk, grad_v_jk;
  const float* grad_lse;  // Like lse, or null.
  void* stream;
} AttnFloydCall;

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

int32_t attn_sm90_abi_version(void);

// Depends on sizes, windows and which strides are 0. No device memory is read.
int64_t attn_sm90_workspace_bytes(const AttnCall* call);
int64_t attn_sm90_workspace_bytes_8bit(const AttnCall* call);

// Null if the driver can run this library. Otherwise why not, valid until the thread's next call.
const char* attn_sm90_probe(void);

// Enqueues the call on its stream. Returns null, or an error as attn_sm90_probe does.
const char* attn_sm90_run(const AttnCall* call);
const char* attn_sm90_run_8bit(const AttnCall* call);  // Only forward.
const char* attn_sm90_run_floyd(const AttnFloydCall* call);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
