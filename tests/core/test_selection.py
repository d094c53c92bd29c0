import asyncio
import concurrent.futures
import dataclasses
import threading
import warnings

import pytest
import torch
from helpers import backend, kernel, leaves, sample

import attn_dispatch as ad
from attn_dispatch._runtime import cache, dispatch, planning
from attn_dispatch._select import registry
from attn_dispatch.plugin import BackendUnavailable, Device, Target
from attn_dispatch.testing import pretend_device

ACCELERATOR = Device(type="tpu", vendor="acme", architecture="v1")


@pytest.fixture
def call():
    return sample("floyd")


def chosen(call, **options):
    return ad.explain("floyd", **call, **options).backend


def test_highest_rank_wins_whatever_the_order_of_registration(call):
    with backend("a", kernel(rank=30)), backend("b", kernel(rank=lambda p: 20)):
        assert chosen(call) == "a"
    with backend("a", kernel(rank=20)), backend("b", kernel(rank=lambda p: p.head_size)):
        assert chosen(call) == "b"


def test_precedence_of_overrides_and_that_the_cache_follows(call, monkeypatch):
    log = []
    a, b, c, d = (backend(n, kernel(log=log, label=n, rank=50 - ord(n) % 10)) for n in "defg")
    with a, b, c, d:
        ad.floyd(**call)
        monkeypatch.setenv("ATTN_DISPATCH_BACKEND", " E , d ")
        ad.floyd(**call)
        with ad.use_backend("f"):
            ad.floyd(**call)
            ad.floyd(**call, backend=["g", "d"])
            with ad.use_backend(None):
                ad.floyd(**call)
        ad.floyd(**call)
        monkeypatch.setenv("ATTN_DISPATCH_BACKEND", "")
        ad.floyd(**call)
    assert "".join(log) == "defgeed"


def test_a_list_applies_to_each_direction_and_nothing_outside_it_is_used():
    call = sample("floyd", grad=True)
    with backend("half", kernel()):
        choice = ad.explain("floyd", **call, backend="half,reference")
        assert (choice.backend, choice.backward_backend) == ("half", "reference")
        with pytest.raises(ad.NoBackendError, match="half: declined: has no backward for floyd"):
            ad.floyd(**call, backend="half")
        with torch.no_grad():
            assert ad.floyd(**call, backend="half").shape == call["q"].shape


def test_use_backend_refuses_an_unknown_name_on_entry():
    with pytest.raises(ad.InvalidInputError, match="unknown backend"), ad.use_backend("cuda"):
        pass


def test_overrides_are_per_thread_and_task(call):
    barrier = threading.Barrier(2, timeout=30)

    def in_thread(name):
        with ad.use_backend(name):
            barrier.wait()
            return chosen(call)

    async def in_task(name):
        with ad.use_backend(name):
            await asyncio.sleep(0)
            return chosen(call)

    async def both_tasks():
        return await asyncio.gather(in_task("a"), in_task("reference"))

    with backend("a", kernel()), concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(in_thread, ["a", "reference"])) == ["a", "reference"]
        assert asyncio.run(both_tasks()) == ["a", "reference"]


def test_choice_follows_grad_mode_determinism_and_plugins():
    log, call = [], sample("floyd", grad=True)
    ad.floyd(**call)
    with backend("no_lse", kernel(log=log, options=(), deterministic=False)):
        with torch.no_grad():
            ad.floyd(**call)
        assert len(log) == 1
        ad.floyd(**call)
        torch.use_deterministic_algorithms(True)
        try:
            with torch.no_grad():
                ad.floyd(**call)
        finally:
            torch.use_deterministic_algorithms(False)
    with torch.no_grad():
        ad.floyd(**call)
    assert len(log) == 1


def test_backward_is_chosen_at_call_time():
    log, call = [], sample("floyd", grad=True)
    with backend("low", kernel(), kernel(direction="backward", log=log, rank=-1)):
        with ad.use_backend("low"):
            out = ad.floyd(**call)
        out.sum().backward()
    assert log == ["backward"]


@pytest.mark.parametrize(
    ("limits", "options", "reason"),
    [
        ({"dtypes": [torch.half]}, {}, "takes torch.float16, not torch.float32"),
        ({"head_sizes": range(1, 33)}, {}, "takes head sizes 1 to 32, not 64"),
        ({"head_sizes": (16, 32)}, {}, "takes head sizes (16, 32), not 64"),
        ({"options": ()}, {"softcap": 1.0}, "does not support `softcap`"),
        ({"options": ()}, {"return_lse": True}, "does not support `return_lse`"),
        (
            {"targets": [Target("cuda", "amd", {"gfx942"})]},
            {},
            "runs on amd cuda gfx942, not on cpu",
        ),
        ({"targets": [Target("cpu", emulated=True)]}, {}, "runs only when named"),
        ({"requires": {"torch": "<2"}}, {}, "needs torch<2, not 2."),
        ({"requires": {"no-such-package": ">=1"}}, {}, "which is not installed"),
        ({"check": lambda problem: ["too small", "too odd"]}, {}, "too small; too odd"),
        ({"check": lambda problem: 1 / 0}, {}, "its limits are faulty: ZeroDivisionError"),
        ({"rank": lambda problem: None}, {}, "its limits are faulty: TypeError"),
        ({"private_lse": True}, {"return_stats": True}, "rounded scores"),
    ],
)
def test_each_limit_gives_its_reason(call, limits, options, reason):
    with backend("picky", kernel(**limits)):
        choice = ad.explain("floyd", **call, **options)
    assert choice.backend == "reference"
    assert reason in str(choice)


def test_an_option_at_its_default_needs_no_declaration(call):
    with backend("bare", kernel(options=())):
        assert chosen(call, mask=None, dropout_p=0, scale=2.0, return_lse=False) == "bare"


def test_a_private_lse_pairs_only_with_its_twin():
    call, log = sample("floyd", "bias", grad=True), []
    pair = [
        kernel(direction=direction, private_lse=True, options={"bias", "return_lse"}, log=log)
        for direction in ("forward", "backward")
    ]
    with backend("rounded", *pair):
        assert chosen(call) == "reference"  # The twin computes no bias gradient.
        call["bias"].requires_grad_(False)
        choice = ad.explain("floyd", **call)
        assert (choice.backend, choice.backward_backend) == ("rounded", "rounded")
        with backend("exact", kernel(rank=20)):
            choice = ad.explain("floyd", **call)
            assert (choice.backend, choice.backward_backend) == ("exact", "reference")
        out, lse = ad.floyd(**call, return_lse=True, backend="reference")
        ad.backward("floyd", out, **call, out=out, lse=lse)
    assert log == []


def test_a_gradient_through_the_lse_goes_to_a_backward_that_takes_it():
    call = sample("floyd", grad=True)
    with backend("plain", kernel(direction="backward", options=())):
        assert ad.explain("floyd", **call).backward_backend == "plain"
        assert ad.explain("floyd", **call, return_lse=True).backward_backend == "reference"


def test_explain_runs_nothing_and_may_find_no_backend(call):
    log = []
    with backend("spy", kernel(log=log)), backend("none"):
        assert chosen(call) == "spy"
        assert chosen(call, backend="none") is None
    assert log == []


def test_a_failing_kernel_raises_and_is_not_retried():
    def fail(*call):
        raise OSError("the card fell out")

    call = sample("floyd", grad=True)
    with backend("bad", kernel(run=fail)), pytest.raises(OSError, match="fell out"):
        ad.floyd(**call)
    with (
        backend("bad", kernel(direction="backward", run=fail)),
        pytest.raises(OSError, match="fell"),
    ):
        torch.autograd.grad(ad.floyd(**call).sum(), leaves(call))


def test_the_cache_is_bounded_and_selection_runs_once_per_shape(call, monkeypatch):
    monkeypatch.setattr(cache, "CAPACITY", 4)
    checked = []
    with backend("counting", kernel(check=lambda problem: checked.append(problem) or ())):
        for scale in range(10):
            ad.floyd(**call, scale=scale)
            ad.floyd(**call, scale=scale)
        assert (len(checked), len(planning.plans), len(dispatch.shortcuts)) == (10, 4, 4)


def messages(*calls, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for call in calls:
            ad.floyd(**call, **options)
    return [str(warning.message) for warning in caught]


@pytest.mark.usefixtures("fresh_warnings")
class TestSlowIsNeverSilent:
    def test_a_cpu_gets_no_warning(self, call):
        assert messages(call) == []

    def test_landing_on_reference_warns_once_per_cause(self, call):
        fast = kernel(targets=[Target("tpu")], options=())
        capped, masked = sample("floyd", "softcap"), sample("floyd", "mask_full")
        with pretend_device(ACCELERATOR), backend("fast", fast):
            first, second = messages(call, capped, capped | {"softcap": 3.0}, masked)
        assert "runs on the slow 'reference' backend: fast does not support `softcap`" in first
        assert "`mask`" in second

    def test_asking_for_reference_does_not_warn(self, call):
        with pretend_device(ACCELERATOR):
            assert messages(call, backend="reference") == []
            assert "no other backend has a kernel" in messages(call)[0]

    def test_a_broken_backend_warns_on_its_own_device_only(self, call):
        def probe():
            raise BackendUnavailable("libacme is missing", "Install it.")

        with backend("acme", kernel(targets=[Target("tpu")]), probe=probe):
            assert messages(call) == []
            with pretend_device(ACCELERATOR):
                (message,) = messages(call, call | {"scale": 2.0})
                with pytest.raises(ad.NoBackendError, match="libacme is missing"):
                    ad.floyd(**call, backend="acme")
        assert "libacme is missing (Install it.)" in message


@pytest.mark.parametrize(
    ("hip", "capability", "name"),
    [
        (None, (8, 0), "sm_80"),
        (None, (9, 0), "sm_90"),
        (None, (12, 0), "sm_120"),
        ("6.4", (9, 0), "gfx90a"),
    ],
)
def test_cuda_probe_names_the_architecture_by_vendor(monkeypatch, hip, capability, name):
    facts = {
        "name": "card",
        "total_memory": 1,
        "multi_processor_count": 2,
        "gcnArchName": "gfx90a:xnack-",
    }
    card = type("Card", (), facts | dict(zip(("major", "minor"), capability, strict=True)))
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    device = ad._contract.device._cuda_device(3)
    assert (device.architecture, device.index) == (name, 3)
    assert device.vendor == ("amd" if hip else "nvidia")


def test_the_choice_follows_the_record_of_the_tensors_device(call):
    with backend("v1_only", kernel(targets=[Target("tpu", architectures={"v1"})])):
        assert chosen(call, device=ACCELERATOR) == "v1_only"
        assert (
            chosen(call, device=dataclasses.replace(ACCELERATOR, architecture="v2")) == "reference"
        )
        assert chosen(call) == "reference"


def test_a_device_that_is_not_here_is_judged_on_limits_alone(call):
    def probe():
        raise BackendUnavailable("libacme is missing")

    with backend("acme", kernel(requires={"libacme": ">=1"}), probe=probe):
        assert chosen(call, device=ACCELERATOR) == "acme"
        assert chosen(call, device="cpu") == "reference"


def test_calls_that_differ_in_anything_but_data_get_their_own_problem():
    seen = []
    spy = kernel("split_k", run=lambda problem, args, result: seen.append((problem.args.q, args.q)))
    q = torch.zeros(2, 2, 3, 4)
    variants = [q, q.transpose(0, 1), q.view(2, 2, 4, 3), q.half(), q.double(), q.view(4, 1, 3, 4)]
    with backend("spy", spy):
        for variant in variants * 2:
            ad.split_k(variant, variant, variant)
        for dtype in (torch.bfloat16, torch.half):
            with torch.autocast("cpu", dtype):
                assert ad.split_k(*[q.bfloat16()] * 3).dtype == dtype
        assert ad.split_k(q.clone().requires_grad_(), q, q).requires_grad
        with torch.inference_mode():
            assert not ad.split_k(q.clone(), q, q).requires_grad
    for planned, real in seen:
        assert (planned.shape, planned.stride(), planned.dtype) == (
            real.shape,
            real.stride(),
            real.dtype,
        )


def test_a_repeated_tensor_takes_the_short_way_and_new_lists_share_a_plan(monkeypatch):
    q, k, _ = sample("split_k").values()
    registry.changed()
    for length in range(5):
        ad.split_k(q, k, k, kv_lens=[length, 9])
    assert (len(planning.plans), len(dispatch.shortcuts)) == (1, 0)
    wanted = ad.split_k(q, k, k)
    monkeypatch.delattr(ad._runtime.dispatch, "_new_call")
    assert torch.equal(ad.split_k(q, k, k), wanted)


def test_a_warning_points_at_the_callers_line(call, fresh_warnings):
    with pretend_device(ACCELERATOR), pytest.warns(ad.BackendWarning) as caught:
        ad.call("floyd", **call)
    assert caught[0].filename == __file__


def test_a_plan_that_is_used_at_every_step_is_never_dropped(call, monkeypatch):
    monkeypatch.setattr(cache, "CAPACITY", 8)
    scales = []
    with backend("counting", kernel(check=lambda p: scales.append(p.args.scale) or ())):
        for step in range(1, 30):
            ad.floyd(**call, scale=0.5)
            ad.floyd(**call, scale=step)
    assert scales == [0.5, *range(1, 30)]


def test_kernels_that_share_a_name_have_their_own_identities(call):
    with backend(
        "twins", kernel(), kernel(rank=9), kernel(name="a", rank=8), kernel(name="a", rank=7)
    ):
        labels = [v.label for v in ad.explain("floyd", **call).verdicts if v.backend == "twins"]
    assert labels == ["twins", "twins (#2)", "twins (a)", "twins (a #2)"]
