"""The structures of csrc/api.h, field by field."""

from ctypes import POINTER, Structure, c_float, c_int32, c_int64, c_uint32, c_void_p

VERSION = 4

FLOAT16, BFLOAT16 = 0, 1
SLIDING_TILE, BLOCK_SPARSE = 0, 1
FORWARD, BACKWARD = 0, 1


class AttnTensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("batch_stride", c_int64),
        ("head_stride", c_int64),
        ("token_stride", c_int64),
    )


class AttnLengths(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("element_bytes", c_int64),
        ("batch_stride", c_int64),
        ("stride", c_int64),
    )


class AttnSlidingTile(Structure):
    _fields_ = (
        ("canvas", c_int32 * 3),
        ("tile", c_int32 * 3),
        ("raster", c_int32),
        ("text_first", c_int32),
        ("windows", POINTER(c_int32)),
        ("text_len", AttnLengths),
    )


class AttnBlockSparse(Structure):
    _fields_ = (
        ("block_size", c_int32),
        ("mask_batch", c_int32),
        ("mask_heads", c_int32),
        ("mask", c_void_p),
        ("mask_strides", c_int64 * 4),
        ("kv_block_sizes", AttnLengths),
        ("fewest_visits_for_8_bits", c_float),
    )


class AttnCall(Structure):
    _fields_ = (
        ("op", c_int32),
        ("direction", c_int32),
        ("dtype", c_int32),
        ("head_size", c_int32),
        ("batch", c_int32),
        ("heads", c_int32),
        ("kv_heads", c_int32),
        ("queries", c_int32),
        ("keys", c_int32),
        ("device", c_int32),
        ("multiprocessors", c_int32),
        ("scale", c_float),
        ("sliding_tile", AttnSlidingTile),
        ("block_sparse", AttnBlockSparse),
        ("q", AttnTensor),
        ("k", AttnTensor),
        ("v", AttnTensor),
        ("out", AttnTensor),
        ("lse", c_void_p),
        ("grad_out", AttnTensor),
        ("grad_q", AttnTensor),
        ("grad_k", AttnTensor),
        ("grad_v", AttnTensor),
        ("grad_lse", c_void_p),
        ("workspace", c_void_p),
        ("stream", c_void_p),
    )


class AttnPairTensor(Structure):
    _fields_ = (("data", c_void_p), ("strides", c_int64 * 4))


class AttnScoreTerm(Structure):
    _fields_ = (("data", c_void_p), ("strides", c_int64 * 5))


class AttnFloydCall(Structure):
    _fields_ = (
        ("direction", c_int32),
        ("dtype", c_int32),
        ("head_size", c_int32),
        ("batch", c_int32),
        ("heads", c_int32),
        ("rows", c_int32),
        ("columns", c_int32),
        ("pivots", c_int32),
        ("device", c_int32),
        ("scale", c_float),
        ("softcap", c_float),
        ("keep_scale", c_float),
        ("drop_below", c_uint32),
        ("seed", c_void_p),
        ("lengths", AttnLengths),
        ("mask", AttnScoreTerm),
        ("bias", AttnScoreTerm),
        ("q", AttnPairTensor),
        ("k_ij", AttnPairTensor),
        ("v_ij", AttnPairTensor),
        ("k_jk", AttnPairTensor),
        ("v_jk", AttnPairTensor),
        ("out", AttnPairTensor),
        ("lse", c_void_p),
        ("row_max", c_void_p),
        ("grad_out", AttnPairTensor),
        ("grad_q", AttnPairTensor),
        ("grad_k_ij", AttnPairTensor),
        ("grad_v_ij", AttnPairTensor),
        ("grad_k_jk", AttnPairTensor),
        ("grad_v_jk", AttnPairTensor),
        ("grad_lse", c_void_p),
        ("stream", c_void_p),
    )
