"""docs/performance.md: the automatic choice beside the fastest peer, one line for each workload."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import fields
from typing import NamedTuple

from attn_dispatch.bench import shapes, tables
from attn_dispatch.bench import workloads as wl
from attn_dispatch.bench.results import AUTO, Results, Row
from attn_dispatch.bench.tables import Table, figure, markdown

INTRODUCTION = """\
# Performance

Times are those of the automatic choice on an {card}, with {versions}.
A pair of figures is forward / train, where train is forward plus backward. Inputs are bf16 unless
the shape says otherwise. "Speed" is the fastest peer's time over ours, so above 1 we are faster,
and within 3% we are level. "Memory" is the peak that a train step adds (or a forward, where there
is none), ours against that peer's.{other_cards}

[benchmarks/README.md](../benchmarks/README.md) has the method and says how each peer is run.
[benchmarks/RESULTS.md](../benchmarks/RESULTS.md) has every row, command and target.
`python benchmarks/report.py` writes that page and this one.

![Speed over the fastest peer on each workload](performance.png)"""

NOTES = {
    "floyd": "Workloads named `-replayed` run from a CUDA graph, on both sides. "
    "Called eagerly, a small graph mostly measures the host.",
    "block_sparse": "In `smooth` neighbouring blocks choose alike; the other masks are random. "
    "Our times include turning the mask into lists of blocks. "
    "cuDNN, FlashAttention 4 (`fa4`) and FlexAttention get theirs beforehand.",
    "sliding_tile": "The canvases from `wan-480p` on are the models' default sizes, which no tile "
    "divides. We read them in raster order, as the models hold them. The peers get the tokens "
    "sorted into padded tiles beforehand, which is not timed.",
    "sliding_chunk_2d": "All peers but `flex` get the tokens sorted into chunks beforehand, "
    'which is not timed. "Shifted" is `neighbor=(0, 1)`.',
    "split_k": "One decoding step, replayed from a CUDA graph. The peers are run on plain "
    "attention only, so compare a workload that has an option with its twin that has none.",
}
MODELS = {
    "floydnet_block": "One FloydNet block",
    "floydnet_8_blocks": "Eight FloydNet blocks",
    "video_sparse_attn": "FastVideo's gated `video_sparse_attn`",
}
# Every shape has these, and they lead its description.
SIZES = {"batch": "B", "heads": "H", "head_size": "D"}
ALWAYS_SHOWN = {"n", "blocks", "top_k", "canvas", "tile", "windows", "grid", "kv_heads", "keys"}
SLOW_HOST = 1.5


class Duel(NamedTuple):
    ours: Row
    peer: Row | None

    @property
    def speed(self) -> float | None:
        return self.peer.ms / self.ours.ms if self.peer and self.peer.ms and self.ours.ms else None


def _duels(results: Results, op: str, workload: str) -> list[Duel]:
    """One for each mode that has our time."""
    modes = dict.fromkeys(row.mode for row in results.rows if row.key[:2] == (op, workload))
    found = (results.find(op, workload, mode, AUTO) for mode in modes)
    return [Duel(row, _peer(results, row)) for row in found if row and row.ms]


def _peer(results: Results, ours: Row) -> Row | None:
    dense = results.find(*ours.key[:3], wl.DENSE_CUDNN)
    return dense if dense and dense.flops == ours.flops else tables.best_peer(results, ours)


def _pair(duels: Sequence[Duel], cell: Callable[[Duel], str]) -> str:
    cells = [cell(duel) for duel in duels]
    return " / ".join(text or "-" for text in cells) if any(cells) else ""


def _speeds(duels: Sequence[Duel]) -> str:
    return _pair(duels, lambda duel: f"{duel.speed:.2f}x" if duel.speed else "")


def _peers(duels: Sequence[Duel]) -> str:
    return " / ".join(dict.fromkeys(duel.peer.contender for duel in duels if duel.peer))


def _speeds_elsewhere(duels: Sequence[Duel], usual_peers: str) -> str:
    named = _peers(duels) not in ("", usual_peers)
    return f"{_speeds(duels)} ({_peers(duels)})" if named else _speeds(duels)


def _short_name(results: Results) -> str:
    return results.device.removeprefix("NVIDIA ").split()[0]


def _setting(name: str, value: object) -> str:
    if name == "windows" and isinstance(value, tuple):
        return _setting("window", value[0]) if len(value) == 1 else "windows by head"
    if isinstance(value, tuple):
        value = "x".join(map(str, value))
    if name in ("dtype", "order", "mode"):
        return str(value)
    label = name.replace("_", " ")
    return label if value is True else f"{label} {value}"


def describe(shape: shapes.Shape) -> str:
    words = [f"{letter}={getattr(shape, name)}" for name, letter in SIZES.items()]
    shown = ALWAYS_SHOWN | ({"window"} if isinstance(shape, shapes.SlidingChunk) else set())
    for field in fields(shape):
        value = getattr(shape, field.name)
        if field.name in (*SIZES, "heads_inside"):
            continue
        if field.name in shown or value != field.default:
            words.append(_setting(field.name, value))
    return ", ".join(words)


def _comparison(cards: Sequence[Results], places: Iterable[tuple[str, str, str, str]]) -> Table:
    """A line for each op, workload and two leading cells. Further cards get one column each."""
    first, *others = cards
    lines: list[tuple[str, ...]] = []
    for op, workload, *leading in places:
        if not (duels := _duels(first, op, workload)):
            continue
        peers = _peers(duels)
        sizes = (tables.memory(row.peak_bytes) for row in duels[-1] if row)
        times = _pair(duels, lambda duel: figure(duel.ours.ms or 0))
        times += " (train)" * all(duel.ours.mode in wl.TRAINING for duel in duels)
        elsewhere = (_speeds_elsewhere(_duels(card, op, workload), peers) for card in others)
        memory = " against ".join(filter(None, sizes))
        lines.append((*leading, times, peers, _speeds(duels), memory, *elsewhere))
    more = (f"Speed on the {_short_name(card)}" for card in others)
    return Table(("Workload", "Shape", "Ours, ms", "Fastest peer", "Speed", "Memory", *more), lines)


def _standard(device_type: str, op: str | None = None) -> list[wl.Workload]:
    return [w for w in wl.WORKLOADS[device_type] if op in (None, w.op) and wl.HOST not in w.modes]


def _eight_bits(cards: Sequence[Results]) -> Table:
    def speeds(card: Results, workload: wl.Workload) -> list[str]:
        rows = (card.find(workload.op, workload.name, wl.FORWARD, name) for name in contenders)
        ours, *rivals = (row and row.ms for row in rows)
        return [f"{rival / ours:.2f}x" if ours and rival else "" for rival in rivals]

    contenders = AUTO, wl.SIXTEEN_BITS, wl.CUDNN_FP8
    first = cards[0]
    others = [card for card in cards[1:] if any(row.approximate for row in card.rows)]
    lines: list[tuple[str, ...]] = []
    for workload in _standard("cuda"):
        ours, _, cudnn = (first.find(workload.op, workload.name, wl.FORWARD, c) for c in contenders)
        if not (ours and ours.ms and ours.approximate):
            continue
        errors = " against ".join(f"{row.error:.3f}" for row in (ours, cudnn) if row and row.error)
        own = workload.name.removesuffix("-8bit"), figure(ours.ms), figure(ours.tflops or 0)
        elsewhere = (", ".join(filter(None, speeds(card, workload))) for card in others)
        lines.append((*own, *speeds(first, workload), errors, *elsewhere))
    header = "Workload", "Ours, ms", "TFLOP/s", "Over our 16 bits", "Over cuDNN's FP8", "Error"
    return Table((*header, *(f"Both speeds on the {_short_name(card)}" for card in others)), lines)


def _losses(devices: Sequence[Results]) -> Table:
    lines: list[tuple[str, ...]] = []
    for device in devices:
        for op, workload in dict.fromkeys(row.key[:2] for row in device.rows):
            for duel in _duels(device, op, workload):
                if duel.peer and duel.speed and duel.speed < 1:
                    place = op, workload, duel.ours.mode, _short_name(device)
                    lines.append((*place, duel.peer.contender, f"{duel.speed:.3f}x"))
    return Table(("Op", "Workload", "Mode", "Device", "Faster peer", "Our speed"), lines)


def _host(results: Results) -> Table:
    lines: list[tuple[str, ...]] = []
    for workload in wl.WORKLOADS["cuda"]:
        cells = []
        for mode in (wl.HOST, wl.HOST_GRAD):
            names = AUTO, wl.KERNEL_WITH_OUTPUTS
            call, bare = (results.find(workload.op, workload.name, mode, name) for name in names)
            if call and call.ms and bare and bare.ms:
                cells += [f"{call.ms * 1e3:.0f}", f"{(call.ms - bare.ms) * 1e3:.0f}"]
        if len(cells) == 4:
            lines.append((workload.op, *cells))
    return Table(
        ("Op", "A call", "Of that, dispatch", "With gradients", "Of that, dispatch"), lines
    )


def _versions(results: Results, ops: Container[str]) -> str:
    """The versions on which these ops' rows were measured."""
    runs = (results.runs[row.run] for row in results.rows if row.op in ops)
    versions = sorted({run.versions.get("attn-dispatch", "unknown") for run in runs})
    return " or ".join(versions)


def _sections(devices: Sequence[Results]) -> Iterator[tuple[str, str, Table]]:
    cards = [device for device in devices if device.device_type == "cuda"]
    for op, note in NOTES.items():
        exact = (w for w in _standard("cuda", op) if not getattr(w.shape, "allow_8bit", False))
        places = ((op, w.name, w.name, describe(w.shape)) for w in exact)
        yield f"`{op}`", note, _comparison(cards, places)
    yield (
        "8 bits",
        "Forwards with `allow_8bit=True`, quantising included. The error is relative to fp64, in "
        "norm, ours against cuDNN's. cuDNN's FP8 kernel takes no partial blocks or uneven rows. "
        "The shapes are those above; `720p-b128` is `720p` in blocks of 128. "
        "[The kernel's page](kernels/sm90_8bit.md) has the errors on other data.",
        _eight_bits(cards),
    )
    timed = dict.fromkeys(row.key[:2] for row in cards[0].rows if row.op in MODELS)
    models = _comparison(cards[:1], sorted((op, name, MODELS[op], name) for op, name in timed))
    yield (
        "Whole models",
        "The same model on both sides, with our import in place of theirs; `benchmarks/models.py` "
        "has the sizes. The guides to [diffusers](diffusers.md#speed) and "
        "[Transformers](transformers.md) time their own models. "
        f"Measured on version {_versions(cards[0], MODELS)}.",
        models._replace(header=("Model", "Workload", *models.header[2:])),
    )
    for cpu in devices[len(cards) :]:
        with_peers = (w for w in _standard("cpu") if set(w.peers) - set(wl.YARDSTICKS))
        places = ((w.op, w.name, f"{w.op} {w.name}", describe(w.shape)) for w in with_peers)
        note = f"`reference` on an {cpu.device}. Measured on version {_versions(cpu, NOTES)}."
        yield "On a CPU", note, _comparison([cpu], places)
    yield (
        "Where we lose",
        "Every row above in which a peer is faster. We also lose in [training a Transformers "
        "model](transformers.md#speed), and on [Flux](diffusers.md#speed) with `top_k` or a "
        "schedule.",
        _losses(devices),
    )
    yield (
        "The host's cost",
        "Microseconds of CPU time for one eager forward whose choice is cached. Dispatch is what "
        "the call adds to allocating the outputs and launching the kernel by hand. These differ "
        "up to threefold between machines, and a CUDA graph removes them.",
        _host(cards[0]),
    )


def _host_slowness(first: Results, card: Results) -> float:
    """How many times as long an op that does nothing takes on the second machine."""
    pairs = ((row, card.find(*row.key)) for row in first.rows if row.contender == wl.NO_OP)
    ratios = [there.ms / here.ms for here, there in pairs if here.ms and there and there.ms]
    return statistics.median(ratios or [1.0])


def _other_card(first: Results, card: Results) -> str:
    """Says so if its figures are of another version, met fewer peers, or had a slow host."""

    def peers(results: Results) -> set[str]:
        timed = {row.contender for row in results.rows if row.ms}
        return {name for name in timed if not results.is_ours(name)} - set(wl.YARDSTICKS)

    text = f"The {_short_name(card)}'s column names its fastest peer where that differs."
    if (theirs := _versions(card, NOTES)) != _versions(first, NOTES):
        text += f" Its figures are of version {theirs}."
    if absent := sorted(peers(first) - peers(card)):
        text += f" They lack `{'`, `'.join(absent)}`, so a ratio there can be too high."
    if (slowness := _host_slowness(first, card)) > SLOW_HOST:
        text += (
            f" That machine's CPU takes {slowness:.1f} times as long over an op that does nothing."
            " So there it is the CPU that sets the ratios of short eager steps, often in our"
            " favour; the `-replayed` rows compare the kernels."
        )
    return text


def render(devices: Sequence[Results]) -> str:
    """`devices` starts with the GPUs, of which the first is shown in full."""
    versions = devices[0].runs[0].versions
    named = " and ".join(
        f"{name} {versions[name]}" for name in ("torch", "triton") if name in versions
    )
    first, *others = (device for device in devices if device.device_type == "cuda")
    other_cards = "".join(f"\n\n{_other_card(first, card)}" for card in others)
    blocks = [INTRODUCTION.format(card=first.device, versions=named, other_cards=other_cards)]
    for title, note, table in _sections(devices):
        blocks += [f"## {title}", note, markdown(table)] if table.rows else []
    return "\n\n".join(blocks) + "\n"
