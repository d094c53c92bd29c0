"""`top_blocks`, on both of its paths, against literal loops."""

import itertools
import math

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch import patterns
from attn_dispatch.patterns import _inputs, _top_blocks

CHOICES = [{"top_k": 2}, {"top_k": 10**30}, {"top_p": 0.7}, {"top_p": 1e-60}, {"top_p": 1}]


@pytest.fixture(params=["plain", "triton"])
def device(request, monkeypatch):
    """Triton's kernels run on the GPU if there is one, and else in the interpreter."""
    if request.param == "plain":
        return "cpu"
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        assert _top_blocks._triton_runs_on(torch.device("cuda", 0))
        return "cuda"
    monkeypatch.setattr(_top_blocks, "_triton_runs_on", lambda device: True)
    return "cpu"


def literal(q, k, size, kv_sizes=None, top_k=None, top_p=None, scale=None):
    q, k = q.double().cpu(), k.double().cpu().repeat_interleave(q.shape[1] // k.shape[1], 1)
    mask = torch.zeros(*q.shape[:2], -(-q.shape[2] // size), -(-k.shape[2] // size), dtype=bool)
    for b, h, row in itertools.product(*map(range, mask.shape[:3])):
        query, scores = q[b, h].split(size)[row].mean(0), {}
        for column, keys in enumerate(k[b, h].split(size)):
            if len(keys := keys[: kv_sizes[b][column] if kv_sizes else size]):
                scores[column] = float(query @ keys.mean(0)) * (scale or q.shape[3] ** -0.5)
        weights = {column: math.exp(s - max(scores.values())) for column, s in scores.items()}
        reached = 0
        for count, column in enumerate(sorted(scores, key=lambda column: -scores[column])):
            mask[b, h, row, column] = count < top_k if top_k else top_p == 1 or reached < top_p
            reached += weights[column] / sum(weights.values())
    return mask


@pytest.mark.parametrize("choice", CHOICES, ids=str)
def test_grouped_heads_and_partial_blocks_with_nan_in_the_padding(choice, device):
    q = 6 * torch.randn(2, 23, 2, 12, device=device).transpose(1, 2)
    k = torch.randn(2, 1, 12, 90, device=device).mT
    sizes = [[20, 3, 0, 20, 20], [0, 20, 17, 1, 4]]
    for b, block in itertools.product(range(2), range(5)):
        k[b, :, 20 * block + sizes[b][block] : 20 * block + 20] = math.nan
    mask = patterns.top_blocks(q, k, block_size=20, kv_block_sizes=sizes, **choice)
    assert torch.equal(mask.cpu(), literal(q, k, 20, sizes, **choice))


def test_rows_in_parts_a_wide_head_and_a_negative_scale(device, monkeypatch):
    monkeypatch.setattr(_inputs, "most_scores", lambda device: 20)
    q, k = torch.randn(2, 1, 2, 10, 136, device=device)
    mask = patterns.top_blocks(q, k, block_size=2, top_p=0.8, scale=-0.3)
    assert torch.equal(mask.cpu(), literal(q, k, 2, top_p=0.8, scale=-0.3))


@pytest.mark.parametrize("choice", [{"top_k": 3}, {"top_p": 0.35}], ids=str)
def test_of_equal_blocks_the_first_are_kept(choice, device):
    k = torch.randn(1, 1, 8, 4, device=device)
    mask = patterns.top_blocks(0 * k[:, :, :1], k, block_size=1, **choice)
    assert mask.flatten().tolist() == [True] * 3 + [False] * 5


@pytest.mark.parametrize(
    "choice",
    [{"top_k": 2, "scale": 1e-60}, {"top_k": 2, "scale": -1e60}, {"top_p": 0.5, "scale": 1e60}],
    ids=str,
)
def test_a_scale_beyond_fp32_still_ranks(choice, device):
    q, k = torch.randn(2, 1, 1, 16, 4, device=device)
    mask = patterns.top_blocks(q, k, block_size=2, **choice)
    assert torch.equal(mask.cpu(), literal(q, k, 2, **choice))


def test_fp16_does_not_overflow_even_under_autocast(device):
    q = torch.full((1, 1, 64, 16), 6e4, dtype=torch.float16, device=device)
    k = torch.cat([q * 0.9, q, q * 0.8], 2)
    with torch.autocast(device, torch.float16):
        assert patterns.top_blocks(q, k, top_p=0.9).flatten().tolist() == [False, True, False]


def test_padded_queries_do_not_count(device):
    q, k = 6 * torch.randn(2, 1, 2, 24, 8, device=device)
    expected = patterns.top_blocks(q[:, :, :11], k, block_size=8, top_p=0.9)
    mask = patterns.top_blocks(q, k, block_size=8, top_p=0.9, q_block_sizes=[8, 3, 0])
    assert torch.equal(mask[:, :, :2], expected) and not mask[:, :, 2].any()
    q[:, :, 11:] = math.nan
    assert torch.equal(patterns.top_blocks(q, k, block_size=8, top_p=0.9)[:, :, :2], expected)


@pytest.mark.parametrize("choice", [{"top_k": 1}, {"top_p": 0.5}], ids=str)
def test_nan_in_a_valid_key_is_not_hidden_and_no_keys_give_no_blocks(choice, device):
    q, k = torch.randn(2, 2, 1, 12, 4, device=device)
    k[0, 0, 5, 0] = math.nan
    mask = patterns.top_blocks(q, k, block_size=4, kv_block_sizes=[[4] * 3, [0] * 3], **choice)
    assert mask[0, 0, :, 1].all() and not mask[1].any()


def test_a_huge_block_and_empty_tensors(device):
    q = torch.randn(1, 2, 5, 4, device=device)
    assert patterns.top_blocks(q, q, top_k=1, block_size=10**30).tolist() == [[[[True]]] * 2]
    assert patterns.top_blocks(q, q[:, :, :0], top_k=1).shape == (1, 2, 1, 0)
    assert patterns.top_blocks(q[:0], q[:0], top_p=0.5).shape == (0, 2, 1, 1)
    assert patterns.top_blocks(q.to("meta"), q.to("meta"), top_k=1).shape == (1, 2, 1, 1)


@pytest.mark.parametrize("choice", [{"top_k": 2}, {"top_p": 0.6}], ids=str)
@pytest.mark.parametrize("listed", [False, True])
def test_one_compiled_graph_serves_every_length(choice, listed):
    def choose(q, k, sizes):
        return patterns.top_blocks(q, k, block_size=4, kv_block_sizes=sizes, **choice)

    torch.compiler.reset()
    compiled = torch.compile(choose, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in ((17, "default"), (20 if listed else 30, "fail_on_recompile")):
        q, k = (torch.randn(2, 3, length, 8, requires_grad=True) for _ in "qk")
        sizes = [4, 2, 0, 4, 1] if listed else torch.randint(5, (-(-length // 4),))
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(q, k, sizes), choose(q, k, sizes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"top_k": None}, "one of the two"),
        ({"top_p": 0.5}, "one of the two"),
        ({"top_k": 0}, "`top_k` is 0"),
        ({"top_k": 0.2}, "`top_k` is 0.2"),
        ({"top_k": None, "top_p": 90}, "`top_p` is 90"),
        ({"block_size": 0}, "`block_size` is 0"),
        ({"scale": math.inf}, "`scale` is inf"),
        ({"kv_block_sizes": [65]}, "holds 65"),
        ({"kv_block_sizes": [1, 1]}, r"has shape \[2\]"),
        ({"kv_block_sizes": [0.5]}, "integers"),
        ({"q_block_sizes": "all"}, "`q_block_sizes` is 'all'"),
        ({"k": torch.ones(1, 3, 9, 8)}, "3 heads"),
        ({"k": torch.ones(1, 4, 9, 7)}, "B and D"),
        ({"k": torch.ones(1, 4, 9, 8, device="meta")}, "is on meta"),
        ({"q": torch.ones(4, 9, 8)}, r"\[B,H,S,D\]"),
        ({"q": torch.ones(1, 4, 9, 8, dtype=torch.int32)}, "dtype"),
    ],
)
def test_it_refuses(changes, message):
    q = torch.ones(1, 4, 9, 8)
    with pytest.raises(ad.InvalidInputError, match=message):
        patterns.top_blocks(**{"q": q, "k": q, "top_k": 1} | changes)


@pytest.mark.gpu
@pytest.mark.parametrize("blocks", [77, 1500, 5000])
@pytest.mark.parametrize("choice", [{"top_k": 20}, {"top_p": 0.9}], ids=str)
def test_a_graph_replays_with_new_values(blocks, choice):
    # Small integers make the scores exact on both paths, and often equal.
    q, k = torch.zeros(2, 1, 2, 2 * blocks, 16, dtype=torch.bfloat16, device="cuda")
    options = {"block_size": 2, "kv_block_sizes": [2] * (blocks - 1) + [1], **choice}
    patterns.top_blocks(q, k, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        mask = patterns.top_blocks(q[:, :, :40], k, **options)
    q.random_(-3, 4), k.random_(-3, 4)
    graph.replay()
    expected = patterns.top_blocks(q[:, :, :40].cpu(), k.cpu(), **options)
    assert (mask.cpu() != expected).sum() <= (0 if "top_k" in choice else 1)
