"""Whether a compiled call may be recorded in Inductor's CUDA graphs."""

from attn_dispatch._contract.errors import InvalidInputError
from attn_dispatch._runtime import pins
from attn_dispatch._runtime.packing import NUMPY_SCALAR, Packed
from attn_dispatch._runtime.symbolic import at_example_sizes
from attn_dispatch._runtime.validation import describe_call
from attn_dispatch._select import override, registry, selector


def fits_in_graph(packed: Packed, pin: str, standalone: bool = False) -> bool:
    """Not if it reads data on the host, which a replay would skip."""
    spec, named, _ = packed.unpack()[0]
    places = packed.places()
    first = spec.tensors[0].name
    if first not in places or NUMPY_SCALAR in packed.structure:
        return False
    device = named[first].device
    checked = pins.checks_device_values(pin) and not places.keys().isdisjoint(spec.names("index"))
    if checked or any(tensor.device != device for tensor in packed.tensors):
        return False
    sizes = [*packed.ints, *(size for tensor in packed.tensors for size in tensor.shape)]
    if (packed.op, packed.structure) in pins.uncapturable and not all(
        type(n) is int for n in sizes
    ):
        return False

    def lands_on_capturable_kernels(example: Packed) -> bool:
        call, backend = example.unpack()
        conditions = pins.conditions_of(pin)
        try:
            conditions = override.narrowed(conditions, backend)
            problem = describe_call(call, conditions.deterministic, registry.device_record(device))
            return selector.choose(problem, conditions, backward_only=standalone).capturable
        except InvalidInputError:
            return False  # It is raised when the call runs, and so keeps its class.

    return at_example_sizes(packed, lands_on_capturable_kernels, unknown=False)
