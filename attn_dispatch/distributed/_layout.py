"""Validates a call on DTensors and works out, without communicating, what each rank does."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from attn_dispatch._contract import checks
from attn_dispatch._contract.errors import InvalidInputError
from attn_dispatch._contract.spec import OpSpec
from attn_dispatch._runtime import autocast, binding, indices
from attn_dispatch._runtime.arguments import Arguments
from attn_dispatch._runtime.validation import describe_call
from attn_dispatch.distributed._axes import EXCHANGED, MERGED, SPLIT_OF, axes_of
from attn_dispatch.distributed._ranges import chunks, contains, key_heads, within

_MAX_LAYOUTS = 256
_layouts: dict[Hashable, "Layout"] = {}


@dataclass(frozen=True)
class Argument:
    """How a rank gets its piece of one tensor argument."""

    shape: torch.Size
    axes: str
    """One letter for each axis; "." where it broadcasts."""
    placements: tuple[Placement, ...]
    """After gathering."""
    gathered: bool
    cuts: Mapping[int, range]
    """What to keep of the local tensor, by axis."""

    def exchanged_on(self) -> int | None:
        """The mesh dimension on which it is still sharded when the op begins."""
        axes = [_sharded_axis(placement) for placement in self.placements]
        dims = (
            d for d, axis in enumerate(axes) if axis is not None and self.axes[axis] in EXCHANGED
        )
        return next(dims, None)


def _sharded_axis(placement: Placement) -> int | None:
    # Strided sharding subclasses Shard in some versions of torch, but its shards are no ranges.
    return placement.dim if type(placement) is Shard else None


def _dims_sharding(placements: Sequence[Placement], axis: int) -> list[int]:
    return [dim for dim, placement in enumerate(placements) if _sharded_axis(placement) == axis]


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def _stand_ins(spec: OpSpec[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """The call on one device, after autocast, with tensors that take no memory."""
    dense = {name: value for name, value in named.items() if _is_dense(value)}
    scalars = {n: torch.empty((), dtype=t.dtype, device=t.device) for n, t in dense.items()}
    scalars = autocast.cast(spec.names("value"), scalars)
    return {**named, **{name: scalars[name].expand(t.shape) for name, t in dense.items()}}


class Layout:
    """Everything about a sharded call that does not depend on its data."""

    def __init__(self, spec: OpSpec[Any], named: Mapping[str, Any], mesh: DeviceMesh) -> None:
        self.spec, self.op_axes = spec, axes_of(spec.name, named)
        self.mesh_shape = tuple(mesh.shape)
        self.coordinate = tuple(mesh.get_coordinate() or ())
        stand_ins = _stand_ins(spec, named)
        whole = binding.Call(spec, stand_ins)
        self.whole = Arguments(whole, describe_call(whole))
        self.op_axes.require(self.whole.problem)
        given = {n: named[n] for n in self.op_axes.tensors if n in self.whole.tensor_names}
        self.extents = {
            letter: size
            for name in spec.names("value")
            for letter, size in zip(self.op_axes.tensors[name], given[name].shape, strict=True)
        }
        heads = self.extents["h"]
        self.group = heads // self.extents.get("g", heads) if heads else 1
        try:
            self.splits = tuple(self._split(given, dim) for dim in range(mesh.ndim))
            if self.splits.count("s") > 1:
                raise _flatten_first("q", "tokens")
            self.arguments = {name: self._argument(name, value) for name, value in given.items()}
        except InvalidInputError as error:
            raise InvalidInputError(f"{spec.name}: {error}") from None
        self.description = self._description(named, stand_ins)
        # Then ranks must know that they agree before they start, and not only before they return.
        self.moves_inputs = bool(named.get("dropout_p") and self.dims("")) or any(
            argument.gathered or argument.exchanged_on() is not None
            for argument in self.arguments.values()
        )

    def dims(self, *splits: str) -> list[int]:
        """The mesh dimensions with one of these splits; "" is that of replicas."""
        return [dim for dim, split in enumerate(self.splits) if split in splits]

    def share(self, letter: str, coordinate: Sequence[int] | None = None) -> range:
        """What a rank, by default this one, works on of an axis, before any all-to-all."""
        if letter == "g":
            return key_heads(self.share("h", coordinate), self.group)
        return self._shard(self.extents[letter], self.dims(letter), coordinate)

    def output_placements(self) -> list[Placement]:
        axes = self.arguments["q"].axes
        return [
            Shard(axes.index(split)) if split and split not in MERGED else Replicate()
            for split in self.splits
        ]

    def grad_placements(self, argument: Argument) -> tuple[Placement, ...]:
        """Where ranks share a tensor but not the work, each has only a part of its gradient."""
        pairs = zip(argument.placements, self.splits, strict=True)
        return tuple(Partial() if split and p.is_replicate() else p for p, split in pairs)

    def _shard(
        self, size: int, dims: Sequence[int], coordinate: Sequence[int] | None = None
    ) -> range:
        part = range(size)
        for dim in dims:
            part = chunks(part, self.mesh_shape[dim])[(coordinate or self.coordinate)[dim]]
        return part

    def _split(self, given: Mapping[str, Any], dim: int) -> str:
        for name, tensor in given.items():
            if name not in self.spec.names("value") or not isinstance(tensor, DTensor):
                continue
            axes, placement = self.op_axes.tensors[name], tensor.placements[dim]
            axis = _sharded_axis(placement)
            if axis is not None and axes[axis] in SPLIT_OF:
                return SPLIT_OF[axes[axis]]
            if name in self.op_axes.anchored and not placement.is_replicate():
                raise _misplaced(name, placement, dim, [letter in SPLIT_OF for letter in axes])
        return ""

    def _argument(self, name: str, value: Any) -> Argument:
        shape = (value if isinstance(value, Tensor) else indices.from_literal(name, value)).shape
        letters = self.op_axes.tensors[name][len(self.op_axes.tensors[name]) - len(shape) :]
        broadcasts = name not in self.spec.names("value")
        axes = "".join(
            "." if broadcasts and size != self.extents.get(letter) else letter
            for letter, size in zip(letters, shape, strict=True)
        )
        given: tuple[Placement, ...] = (Replicate(),) * len(self.splits)
        if isinstance(value, DTensor):
            given = tuple(value.placements)
        placements = self._usable_placements(name, given, axes)
        if isinstance(value, DTensor):
            self._check_local_shape(name, value)
        cuts = {}
        for axis, letter in enumerate(axes):
            if letter in SPLIT_OF and letter not in EXCHANGED:
                held = self._shard(shape[axis], _dims_sharding(placements, axis))
                cuts[axis] = within(held, self.share(letter))
        return Argument(shape, axes, placements, placements != given, cuts)

    def _usable_placements(
        self, name: str, given: Sequence[Placement], axes: str
    ) -> tuple[Placement, ...]:
        """`given`, with Replicate wherever some rank would lack what it needs."""
        placements, anchored = list(given), name in self.op_axes.anchored
        for dim, (placement, split) in enumerate(zip(given, self.splits, strict=True)):
            axis = _sharded_axis(placement)
            if placement.is_replicate() or (axis is not None and SPLIT_OF.get(axes[axis]) == split):
                continue
            if anchored:
                matching = [SPLIT_OF.get(letter) == split for letter in axes]
                raise _misplaced(name, placement, dim, matching)
            placements[dim] = Replicate()
        for axis, letter in enumerate(axes):
            dims = _dims_sharding(placements, axis)
            if letter in EXCHANGED and len(dims) > 1:
                raise _flatten_first(name, "pivots")
            if not dims or letter in EXCHANGED or self._lines_up(letter, dims):
                continue
            if anchored and not (letter == "g" and self.op_axes.gathers_key_heads):
                raise self._misaligned(name, letter, axis)
            for dim in dims:
                placements[dim] = Replicate()
        return tuple(placements)

    def _lines_up(self, letter: str, dims: Sequence[int]) -> bool:
        """Whether sharding an axis on `dims` leaves every rank its share."""
        splitting = self.dims(SPLIT_OF[letter])
        places = (range(n if d in splitting else 1) for d, n in enumerate(self.mesh_shape))
        return all(
            contains(self._shard(self.extents[letter], dims, place), self.share(letter, place))
            for place in itertools.product(*places)
        )

    def _misaligned(self, name: str, letter: str, axis: int) -> InvalidInputError:
        if letter == "g":
            came = f"has {self.extents['g']} heads, whose shards part them from their queries"
            expected = f"shards of `q`'s {self.extents['h']} heads that keep the groups whole"
            fix = "Shard the cache by token instead, or replicate it."
            return checks.wrong(name, came, expected, fix)
        came = f"has axis {axis} sharded on only some of the mesh dimensions {self.dims(letter)}"
        return checks.wrong(name, came, "all that split this axis", "Use `.redistribute()`.")

    def _check_local_shape(self, name: str, tensor: DTensor) -> None:
        placements = tensor.placements
        if not all(type(p) in (Shard, Replicate, Partial) for p in placements):
            return
        came = list(tensor.to_local().shape)
        shards = (self._shard(n, _dims_sharding(placements, a)) for a, n in enumerate(tensor.shape))
        if came != (expected := list(map(len, shards))):
            raise checks.wrong(
                name,
                f"has a local tensor of shape {came}",
                f"{expected} for {list(tensor.shape)} placed as {list(placements)}",
                "DTensor shards have the sizes that `torch.chunk` gives.",
            )

    def _description(
        self, named: Mapping[str, Any], stand_ins: Mapping[str, Any]
    ) -> dict[str, str]:
        """What must be equal on all ranks, by argument."""
        problem = self.whole.problem
        learned = binding.wanted_gradients(self.spec.names("value", "bias"), named)
        described = {"op": self.spec.name}
        for name in self.spec.parameters:
            value = named.get(name) if name in self.op_axes.tensors else getattr(problem.args, name)
            if isinstance(value, Tensor):
                placed = list(value.placements) if isinstance(value, DTensor) else "a plain tensor"
                needs = ", needing a gradient" if name in learned else ""
                described[name] = f"({list(value.shape)}, {stand_ins[name].dtype}, {placed}{needs})"
            else:
                described[name] = repr(value)
        flags = self.spec.result_flags
        return described | {flag: repr(flag in problem.options) for flag in flags}


def _misplaced(
    name: str, placement: Placement, dim: int, allowed: Sequence[bool]
) -> InvalidInputError:
    choices = [f"Shard({axis})" for axis, fits in enumerate(allowed) if fits]
    return checks.wrong(
        name,
        f"is placed as {placement!r} on mesh dimension {dim}",
        " or ".join([*choices, "Replicate()"]),
        "Use `.redistribute()`; a tensor this large is not moved unasked.",
    )


def _flatten_first(name: str, what: str) -> InvalidInputError:
    came = f"has its {what} split over several mesh dimensions"
    return checks.wrong(name, came, "one", "Use a mesh in which they are a single dimension.")


def _check_mesh(op: str, named: Mapping[str, Any], mesh: DeviceMesh) -> None:
    for name, value in named.items():
        if isinstance(value, DTensor) and value.device_mesh != mesh:
            raise InvalidInputError(
                f"{op}: `{name}` is on {value.device_mesh}; expected all DTensors on {mesh}."
            )
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise InvalidInputError(f"{op}: this rank is not in {mesh}; call only on those that are.")
    if list(coordinate) != [mesh.get_local_rank(dim) for dim in range(mesh.ndim)]:
        raise InvalidInputError(
            f"{op}: the ranks of {mesh} are not in the order of its process groups; expected "
            "them to ascend along each dimension."
        )


def _traits(value: Any) -> Hashable:
    """Everything about an argument that a layout may depend on."""
    if not isinstance(value, Tensor):
        return repr(value)
    if not _is_dense(value):
        return None  # Validation refuses it.
    shards = (value.placements, value.to_local().shape) if isinstance(value, DTensor) else None
    return value.shape, value.dtype, value.device, value.requires_grad, shards


def find_layout(spec: OpSpec[Any], named: Mapping[str, Any], mesh: DeviceMesh) -> Layout:
    _check_mesh(spec.name, named, mesh)
    kind = mesh.device_type
    casting = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    modes = torch.is_grad_enabled(), casting and torch.get_autocast_dtype(kind)
    place = tuple(mesh.shape), tuple(mesh.get_coordinate() or ())
    key = (spec, modes, place, *named, *map(_traits, named.values()))
    layout = _layouts.get(key)
    if layout is None:
        if len(_layouts) >= _MAX_LAYOUTS:
            _layouts.clear()
        layout = _layouts[key] = Layout(spec, named, mesh)
    return layout
