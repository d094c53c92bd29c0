"""The example layer, and so the migration guide's mapping, against that model's definition.

The model pads the image to whole chunks, and lays beside each chunk the chunks that rolling the
image brings there. `by_definition` does that one query at a time, from a checkpoint's tensors.
"""

import itertools
import re
import runpy
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

ROOT = Path(__file__).parents[1]
EXAMPLE = runpy.run_path(str(ROOT / "examples" / "vision_longformer.py"))
Layer = EXAMPLE["LongformerAttention"]
WIDTH, HEADS, W, NGLO = 8, 2, 2, 2
# The chunks that each mode sees are numbered 0 to 8, row by row; a query's own is number 4.
BLOCKS = {0: range(9), -1: [4]} | {m: [4, m - 1 if m <= 4 else m] for m in range(1, 9)}


def checkpoint(sharew):
    shapes = {"query": WIDTH, "kv": 2 * WIDTH, "proj": WIDTH}
    state = {}
    for name, outputs in shapes.items():
        for part, shape in (("weight", (outputs, WIDTH)), ("bias", (outputs,))):
            state[f"{name}.{part}"] = local = torch.randn(shape) / 2
            state[f"{name}_global.{part}"] = local if sharew else torch.randn(shape) / 2
    state["local_relative_position_bias_table"] = torch.randn((4 * W - 1) ** 2, HEADS)
    state["g2l_relative_position_bias"] = torch.randn(2, HEADS, NGLO)
    state["g2g_relative_position_bias"] = torch.randn(HEADS, NGLO, NGLO)
    return {name: tensor.double() for name, tensor in state.items()}


def image_keys(x, y, nx, ny, exact, mode):
    """The token and the row of the bias table for each key that a query on the image sees."""
    padded = [-(-size // W) * W for size in (nx, ny)]
    for block, i, j in itertools.product(BLOCKS[mode], range(W), range(W)):
        at = (x // W + block // 3 - 1) * W + i, (y // W + block % 3 - 1) * W + j
        key_x, key_y = (at[0] % padded[0], at[1] % padded[1]) if exact == -1 else at
        too_far = exact == 1 and max(abs(x - key_x), abs(y - key_y)) > W
        if 0 <= key_x < nx and 0 <= key_y < ny and not too_far:
            row = (x - at[0] + 2 * W - 1) * (4 * W - 1) + y - at[1] + 2 * W - 1
            yield NGLO + key_x * ny + key_y, row


def by_definition(state, tokens, nx, ny, exact, mode):
    def linear(name, x):
        return x @ state[f"{name}.weight"].T + state[f"{name}.bias"]

    def attend(suffix, query, keys, bias):
        q = linear("query" + suffix, tokens[query]).view(HEADS, -1)
        k, v = linear("kv" + suffix, tokens[keys]).view(len(keys), 2, HEADS, -1).unbind(1)
        weights = ((k * q).sum(-1) * q.shape[1] ** -0.5 + bias).softmax(0)
        return linear("proj" + suffix, (weights[..., None] * v).sum(0).flatten())

    g2l, g2g = state["g2l_relative_position_bias"], state["g2g_relative_position_bias"]
    rows = []
    for query in range(NGLO):
        bias = torch.cat([g2g[:, query].T, g2l[0, :, query].expand(nx * ny, -1)])
        rows.append(attend("_global", query, list(range(len(tokens))), bias))
    for x, y in itertools.product(range(nx), range(ny)):
        keys, cells = map(list, zip(*image_keys(x, y, nx, ny, exact, mode), strict=True))
        bias = torch.cat([g2l[1].T, state["local_relative_position_bias_table"][cells]])
        rows.append(attend("", NGLO + x * ny + y, [*range(NGLO), *keys], bias))
    return torch.stack(rows)


@pytest.mark.parametrize(("exact", "mode"), [(1, 0), *itertools.product((0, -1), range(-1, 9))])
def test_the_layer_loads_a_checkpoint_and_computes_what_the_model_does(exact, mode):
    torch.manual_seed(0)
    (nx, ny), sharew = (6, 8) if exact == -1 else (5, 7), bool(mode % 2)
    layer, state = Layer(WIDTH, HEADS, W, NGLO, exact, mode, sharew).double(), checkpoint(sharew)
    layer.load_state_dict(state)
    if mode > 0:
        layer.shifts[:] = torch.tensor(EXAMPLE["SHIFTS"][mode - 1])
    tokens = torch.randn(NGLO + nx * ny, WIDTH, dtype=torch.float64)
    expected = by_definition(state, tokens, nx, ny, exact, mode)
    torch.testing.assert_close(layer(tokens[None], nx, ny)[0], expected)
    if mode == 1:
        expected = by_definition(state, tokens, nx, ny, exact, 0)
        torch.testing.assert_close(layer.eval()(tokens[None], nx, ny)[0], expected)


def test_the_guide_lists_the_same_shifts():
    guide = (ROOT / "docs" / "migration.md").read_text()
    (row,) = re.findall(r"^\| `neighbor` \|(.*)", guide, re.MULTILINE)
    assert re.findall(r"`(\(.*?\))`", row) == list(map(str, EXAMPLE["SHIFTS"]))


def test_one_compiled_graph_trains_every_parameter_with_new_shifts():
    torch.manual_seed(0)
    layer, counter = (
        Layer(WIDTH, HEADS, W, 2, mode=1, sharew=False),
        CompileCounterWithBackend("aot_eager"),
    )
    compiled = torch.compile(layer, backend=counter, fullgraph=True)
    x = torch.randn(1, 2 + 5 * 5, WIDTH)
    losses = [compiled(x, 5, 5).square().sum() for _ in range(6)]
    sum(losses).backward()
    assert counter.frame_count == 1
    assert len({loss.item() for loss in losses}) > 2
    assert all(0 < parameter.grad.norm() < torch.inf for parameter in layer.parameters())


def test_training_lowers_the_loss():
    losses = EXAMPLE["main"](side=9, window=4, steps=8)
    assert losses[-1] < losses[0] / 2
