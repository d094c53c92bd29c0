import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch._contract.device import KNOWN_DEVICES
from attn_dispatch.plugin import Problem
from attn_dispatch_triton import triton_private
from attn_dispatch_triton.launch import Launch, aligned, row_alignment
from attn_dispatch_triton.limits import dot_precision
from attn_dispatch_triton.tiled.schedule import Schedule

triton = pytest.importorskip("triton")
tl = triton.language
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def scale_and_add(source, addend, target, size, factor, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = factor * tl.load(source + index, mask=index < size)
    if addend is not None:
        values += tl.load(addend + index, mask=index < size)
    tl.store(target + index, values, mask=index < size)


def tripling(size):
    return Launch(scale_and_add, (size // 1024,), BLOCK=1024, factor=3.0, size=size, num_warps=2)


class Recorder:
    """A kernel that notes which way each launch took."""

    arg_names = ("first", "second", "size", "BLOCK")

    function, packed_metadata = "function", "metadata"

    def __init__(self):
        self.calls = []

    def __getitem__(self, grid):
        def launch(*args, **options):
            self.calls.append("jit")
            self.options = options
            return self.compile()

        return launch

    def compile(self):
        return self

    def run(self, *args):
        self.calls.append("direct")
        self.last = args


@pytest.fixture
def driver(monkeypatch):
    active = SimpleNamespace(get_current_device=lambda: 3, get_current_stream=lambda i: 10 * i)
    monkeypatch.setattr(triton.runtime.driver, "_active", active)
    return active


def test_aligned_calls_after_the_first_skip_the_jit(driver):
    kernel, tensor, descriptor = Recorder(), torch.zeros(8), object()
    launch = Launch(kernel, (5,), BLOCK=64, num_warps=2, size=7)
    for first in (tensor[1:], tensor, tensor[4:], tensor[1:], tensor):
        launch(first, descriptor)
    assert kernel.calls == ["jit", "jit", "direct", "jit", "direct"]
    assert kernel.last[:6] == (5, 1, 1, 30, "function", "metadata")
    assert kernel.last[9:] == (tensor.data_ptr(), descriptor, 7, 64)


def test_a_tensor_that_may_have_any_alignment_skips_the_jit_too(driver):
    kernel, tensor = Recorder(), torch.zeros(8)
    kernel.do_not_specialize_on_alignment = ["second"]
    launch = Launch(kernel, (5,), BLOCK=64, size=7)
    for first, second in ((0, 1), (0, 2), (1, 2), (0, 0)):
        launch(tensor[first:], tensor[second:])
    assert kernel.calls == ["jit", "direct", "jit", "direct"]


@pytest.mark.parametrize(
    "name", ["arg_names", "run", "function", "packed_metadata", "get_current_stream"]
)
def test_without_a_private_name_every_launch_takes_the_public_way(driver, monkeypatch, name):
    monkeypatch.delattr(Recorder if hasattr(Recorder, name) else driver, name)
    kernel = Recorder()
    launch = Launch(kernel, (5,), BLOCK=64, size=7)
    for _ in range(3):
        launch(torch.zeros(8), None)
    assert kernel.calls == ["jit"] * 3


def test_without_tritons_hash_a_schedule_follows_the_packages_source(monkeypatch):
    functions = {"own": tripling, "start": aligned, "visit": row_alignment}
    schedule = Schedule(**functions, rows=64, step=64, transposed=False, threads=128)
    keys = {repr(schedule), repr(replace(schedule, own=aligned)), repr(replace(schedule, rows=32))}
    monkeypatch.setattr(triton_private, "_package_digest", lambda: "edited")
    assert len({*keys, repr(schedule)}) == 4


def test_the_compiled_kernel_lives_as_long_as_its_handle_is_used(driver):
    kernel, made = Recorder(), weakref.WeakSet()

    def compile_():
        made.add(compiled := Recorder())
        compiled.run = kernel.run
        return compiled

    kernel.compile = compile_
    launch = Launch(kernel, (1,), BLOCK=64, size=7)
    launch(torch.zeros(8), None)
    assert len(made) == 1
    del launch
    assert len(made) == 0


@pytest.mark.parametrize(("options", "fused"), [({}, True), ({"enable_fp_fusion": False}, False)])
def test_fused_multiply_adds_are_asked_for(driver, options, fused):
    kernel = Recorder()
    Launch(kernel, (1,), BLOCK=64, size=7, **options)(torch.zeros(8), None)
    assert kernel.options["enable_fp_fusion"] is fused


def test_triton_itself_launches_with_the_arguments_that_the_direct_path_gives():
    """Warns of a Triton release that changes them, also where there is no GPU."""
    compiled = mock.Mock(function="function", packed_metadata="metadata")
    triton.compiler.CompiledKernel.__getitem__(compiled, (5, 1, 1))("first", stream=30)
    (call,) = compiled.run.call_args_list
    assert call.args[:6] == (5, 1, 1, 30, "function", "metadata")
    assert call.args[9:] == ("first",)


def test_a_missing_argument_is_named():
    with pytest.raises(TypeError, match=r"2 tensors .*'size'"):
        Launch(Recorder(), (1,), BLOCK=64)(torch.zeros(8), None)


def test_results_follow_the_addresses():
    launch, values = tripling(2048), torch.randn(2056, device=DEVICE)
    for offset in (0, 4, 1, 0):
        source, target = values[offset : offset + 2048], torch.empty(2048, device=DEVICE)
        launch(source, None, target)
        assert torch.equal(target, 3 * source)


def test_threads_share_a_launch():
    launch = tripling(4096)

    def triple(value):
        source = torch.full((4096,), float(value), device=DEVICE)
        target = torch.empty_like(source)
        launch(source, None, target)
        return target.unique().tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(triple, range(12))) == [[3.0 * value] for value in range(12)]


@pytest.mark.gpu
def test_the_direct_path_uses_the_current_stream():
    launch, source, target = tripling(1024), *torch.zeros(2, 1024, device="cuda")
    launch(source, None, target)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch(source, None, target)
    source.fill_(2)
    graph.replay()
    assert target.unique().tolist() == [6.0]


@pytest.mark.parametrize(
    ("view", "copied"),
    [
        (lambda t: t, False),
        (lambda t: t.transpose(0, 1), False),
        (lambda t: t[..., 8:24], False),
        (lambda t: t[..., :20], False),
        (lambda t: t[:1].expand(4, -1, -1), False),
        (lambda t: t[..., 1:17], True),
        (lambda t: t[..., ::2], True),
        (lambda t: t[..., :1].expand(-1, -1, 16), True),
        (lambda t: t.view(-1)[:100].view(5, 20)[:, :16], True),
        (lambda t: t.view(-1)[1:33], True),
    ],
)
def test_aligned_copies_only_what_vector_loads_cannot_read(view, copied):
    tensor = view(torch.randn(3, 5, 32).half())
    result = aligned(tensor)
    assert (result is not tensor) == copied
    assert torch.equal(result, tensor)
    assert result.data_ptr() % 16 == 0 and result.stride(-1) == 1
    unit = row_alignment(tensor.shape[-1], tensor.dtype)
    assert all(stride % unit == 0 for stride in result.stride()[:-1])


@pytest.mark.parametrize(
    ("tensor", "elements"),
    [
        (torch.randn(()).expand(3, 5, 32), 32),
        (torch.randn(5, 33)[:, 1:].expand(3, 5, 32), 5 * 32),
        (torch.randn(3, 1, 64)[..., ::2].expand(3, 5, 32), 3 * 32),
    ],
)
def test_aligned_copies_a_repeated_row_once(tensor, elements):
    result = aligned(tensor)
    assert torch.equal(result, tensor) and aligned(result) is result
    assert result.untyped_storage().nbytes() == 4 * elements


def test_fp32_is_rounded_only_when_tf32_is_allowed():
    device = KNOWN_DEVICES["h100"]
    problem = Problem(op="floyd", device=device, dtype=torch.float32, head_size=64, args=None)
    assert dot_precision(problem) != "tf32"
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert dot_precision(problem) == "tf32"
    finally:
        matmul.fp32_precision = before


@pytest.mark.parametrize(
    ("device", "backend"),
    [
        (replace(KNOWN_DEVICES["a100"], architecture="sm_75"), "reference"),
        (KNOWN_DEVICES["a100"], "triton"),
        (replace(KNOWN_DEVICES["a100"], architecture="sm_120"), "triton"),
        (KNOWN_DEVICES["mi300x"], "triton"),
        (KNOWN_DEVICES["cpu"], "reference"),
    ],
    ids=str,
)
def test_which_devices_get_triton(device, backend):
    tensors = [torch.empty(1, 1, 4, 4, 64, dtype=torch.float16, device="meta")] * 5
    assert ad.explain("floyd", *tensors, device=device).backend == backend
