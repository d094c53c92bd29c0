"""What a table chooses."""

import itertools
import time

import pytest
import torch
from helpers import OPS, backend, kernel, sample

import attn_dispatch as ad
from attn_dispatch._select import subjects
from attn_dispatch.testing import pretend_device


def tuned(op, *args, **kwargs):
    with ad.tune():
        ad.call(op, *args, **kwargs)
    return ad.explain(op, *args, **kwargs)


def chosen(choice):
    return choice.backend, choice.backward_backend


def test_nothing_is_timed_unless_asked(rivals, qkv):
    assert rivals.ran(ad.split_k, *qkv(grad=True)) == ["old forward", "old backward"]
    assert "tuning" not in str(ad.explain("split_k", *qkv()))


def test_each_direction_gets_its_fastest_until_the_table_is_unloaded(rivals, qkv):
    inputs = qkv(grad=True)
    assert rivals.ran(ad.split_k, *inputs) == ["old forward", "old backward"]
    with ad.tune():
        assert rivals.ran(ad.split_k, *inputs)[-2:] == ["new forward", "old backward"]
        assert rivals.ran(ad.split_k, *inputs) == ["new forward", "old backward"]
    assert rivals.ran(ad.split_k, *inputs) == ["new forward", "old backward"]
    assert rivals.ran(ad.split_k, *qkv(keys=99)) == ["old forward"]
    ad.load_tuning(None)
    assert rivals.ran(ad.split_k, *inputs) == ["old forward", "old backward"]


def test_explain_and_the_progress_show_the_times(rivals, qkv, capsys):
    choice = tuned("split_k", *qkv(grad=True))
    assert [v.ms for v in choice.verdicts if not v.reasons] == [10, 20, 100, 30, 60, 100]
    assert "forward new: chosen; 10 ms" in str(choice)
    assert "backward new: eligible; 60 ms" in str(choice)
    assert "tuning: the table chose new over old for the forward; timed on CPU" in str(choice)
    assert "the table keeps the default" in str(
        ad.explain("split_k", *qkv(grad=True), backend="old")
    )
    shown = capsys.readouterr()
    assert "timing 6 kernels for split_k" in shown.err and "forward on old: 20 ms" in shown.err
    assert not shown.out
    assert str(ad.explain("split_k", *qkv(keys=99))).endswith("tuning: no entry")
    with ad.tune(progress=False):
        ad.split_k(*qkv(keys=99))
    assert not capsys.readouterr().err


def test_the_real_clock_finds_a_kernel_that_sleeps(qkv):
    def asleep(*call):
        time.sleep(0.1)
        kernel("split_k").run(*call)

    with backend("sleepy", kernel("split_k", run=asleep)):
        choice = tuned("split_k", *qkv())
    assert choice.backend == "reference" and choice.verdicts[1].ms >= 100


@pytest.mark.parametrize(
    ("times", "winner"),
    [([9.85], "old"), ([9.75], "new"), ([5.0, 9.0, 13.0], "old"), ([1.0, 5.0, 9.0], "new")],
)
def test_a_difference_within_the_noise_keeps_the_default(field, qkv, times, winner):
    field.add("old", 10.0, rank=20)
    field.add("new", itertools.cycle(times).__next__)
    assert tuned("split_k", *qkv()).backend == winner


def test_the_hosts_time_counts_unless_it_is_turned_off(field, qkv):
    field.add("old", (20.0, 5.0), rank=20)
    field.add("new", (10.0, 30.0))
    choice = tuned("split_k", *qkv())
    assert choice.backend == "old" and "30 ms +- 0.0%, host-bound (device 10)" in str(choice)
    with ad.tune(host_time=False):
        assert field.ran(ad.split_k, *qkv())[-1] == "new forward"


@pytest.mark.parametrize(("backward", "winner"), [(35.0, "twin"), (45.0, "old")])
def test_kernels_with_a_private_lse_win_or_lose_as_a_pair(field, qkv, backward, winner):
    field.add("old", 20.0, 30.0, rank=20)
    field.add("twin", 10.0, backward, private_lse=True)
    assert chosen(tuned("split_k", *qkv(grad=True))) == (winner, winner)


def test_a_backward_is_timed_on_the_result_of_a_forward_that_pairs_with_it(field, qkv):
    def mark_or_check(problem, args, result, *gradients):
        if gradients:
            assert bool((result.lse == marked[0]).all())
        else:
            marked[:] = [result.lse.mul_(1 + 2e-7).clone()]

    marked = []
    field.add("old", 20.0, 30.0, rank=20)
    field.add("twin", 25.0, 10.0, private_lse=True, after=mark_or_check)
    assert chosen(tuned("split_k", *qkv(grad=True))) == ("twin", "twin")


def test_a_fast_backward_never_comes_to_follow_the_fallbacks_forward(field, qkv):
    field.add("fast", 120.0, 10.0)
    assert chosen(tuned("split_k", *qkv(grad=True))) == ("fast", "fast")
    assert tuned("split_k", *qkv()).backend == "reference"


def test_a_kernel_that_ranks_itself_last_for_a_call_stays_there(field, qkv):
    field.add("unsafe", 1.0, rank=lambda problem: -1 if problem.args.scale > 100 else 10)
    assert tuned("split_k", *qkv()).backend == "unsafe"
    assert ad.explain("split_k", *qkv(), scale=1e3).backend == "reference"
    assert "not timed: it is a last resort" in str(tuned("split_k", *qkv(keys=99), scale=1e3))


def test_a_kernel_that_was_a_last_resort_when_timed_is_not_held_to_it(field, qkv):
    field.add("unsafe", 1.0, rank=lambda problem: -1 if problem.args.scale > 100 else 10)
    assert tuned("split_k", *qkv(), scale=1e3).backend == "reference"
    choice = ad.explain("split_k", *qkv())
    assert choice.backend == "unsafe" and "no time for the forward on unsafe" in str(choice)
    assert tuned("split_k", *qkv()).forward.ms == 1


def test_a_table_does_not_make_a_gpu_call_unfit_for_capture(field, qkv):
    field.add("old", 20.0, rank=20)
    field.add("waits", 1.0, capturable=False)
    assert tuned("split_k", *qkv()).backend == "waits"
    with pretend_device(ad.Device(type="cuda", vendor="acme")):
        assert tuned("split_k", *qkv()).backend == "old"


def test_the_users_restrictions_and_order_come_first(rivals, qkv):
    with ad.tune(), ad.use_backend("old"):
        assert set(rivals.ran(ad.split_k, *qkv())) == {"old forward"}
    assert "no time for the forward on new" in str(ad.explain("split_k", *qkv()))
    assert tuned("split_k", *qkv()).backend == "new"
    with ad.tune():
        for names in ("old", "old,new", "new,old"):
            assert rivals.ran(ad.split_k, *qkv(), backend=names) == [f"{names[:3]} forward"]


def test_deterministic_mode_has_entries_of_its_own(field, qkv):
    field.add("old", 20.0, rank=20)
    field.add("steady", 15.0)
    field.add("racy", 10.0, deterministic=False)
    assert tuned("split_k", *qkv()).backend == "racy"
    torch.use_deterministic_algorithms(True)
    try:
        assert field.ran(ad.split_k, *qkv()) == ["old forward"]
        assert tuned("split_k", *qkv()).backend == "steady"
        assert "racy forward" not in field.log
    finally:
        torch.use_deterministic_algorithms(False)


def test_lengths_that_grow_fall_into_buckets(rivals, qkv, capsys):
    q, k, v = qkv(keys=200)
    with ad.tune():
        for length in range(97, 193):
            ad.split_k(q, k[:, :, :length], v[:, :, :length], kv_lens=[length])
    assert capsys.readouterr().err.count("timing") == 2
    assert rivals.ran(ad.split_k, *qkv(keys=150), kv_lens=torch.tensor([3])) == ["new forward"]
    assert sorted({subjects.bucket(n) for n in range(50)})[:9] == [0, 1, 2, 3, 4, 6, 8, 12, 16]


def test_a_schedule_of_windows_needs_few_entries(capsys):
    q = torch.randn(1, 3, 27, 8)
    video = {"canvas": (3, 3, 3), "tile": (1, 1, 1), "order": "tile"}
    with ad.tune():
        for window in itertools.permutations([(1, 1, 1), (3, 1, 1), (1, 3, 3)]):
            ad.sliding_tile(q, q, q, window=window, **video)
    assert capsys.readouterr().err.count("timing") == 1


def test_the_heaviest_data_decides_once_the_block_has_ended(field, qkv):
    lengths = torch.tensor([4])
    field.add("old", lambda: float(lengths), rank=20)
    field.add("new", 20.0)
    inputs = qkv(keys=64)
    with ad.tune():
        runs = {}
        for length in (4, 6, 64, 64, 4):
            runs[length] = field.ran(ad.split_k, *inputs, kv_lens=lengths.fill_(length))
            assert runs[length][-1] == "old forward"
        assert [len(ran) for ran in runs.values()] == [1, 1, 1]
    assert field.ran(ad.split_k, *inputs, kv_lens=lengths) == ["new forward"]


def test_another_layout_uses_the_entry_until_it_has_its_own(rivals, qkv):
    tuned("split_k", *qkv())
    heads_inside = [t.transpose(1, 2).contiguous().transpose(1, 2) for t in qkv()]
    choice = ad.explain("split_k", *heads_inside)
    assert choice.backend == "new" and "in another memory layout" in str(choice)
    rivals.costs["new forward"] = 50.0
    assert tuned("split_k", *heads_inside).backend == "old"
    assert ad.explain("split_k", *qkv()).backend == "new"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("op", OPS)
def test_every_op_is_tuned_for_training(field, op):
    field.add("old", 20.0, 30.0, op, rank=20)
    field.add("new", 10.0, 10.0, op)
    assert chosen(tuned(op, **sample(op, grad=True), return_lse=True)) == ("new", "new")


@pytest.mark.filterwarnings("error")
def test_a_fallback_that_is_faster_does_not_warn(field, qkv, fresh_warnings):
    field.add("slow", 500.0)
    with pretend_device(ad.Device(type="xpu")):
        assert tuned("split_k", *qkv()).backend == "reference"
