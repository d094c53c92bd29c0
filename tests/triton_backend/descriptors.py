"""Finds the pattern that ptxas 12.8, which Triton 3.6 brings, compiles wrongly for Hopper.

Where operands of two swizzles take turns at one address of shared memory, it can derive the
second's wgmma descriptors from a register that it has not yet written.
"""

import collections
import re

_DESCRIPTOR = re.compile(r"(?:or\.b64|add\.s64)\s+(%rd\d+), (%rd\d+), (-?\d{15,});")


def mixed_swizzles(ptx):
    """The registers holding an address from which descriptors of several swizzles are made."""
    used = set(re.findall(r"%rd\d+", "".join(re.findall(r"wgmma\.mma_async[^;]*", ptx))))
    swizzles = collections.defaultdict(set)
    for descriptor, address, fields in _DESCRIPTOR.findall(ptx):
        if descriptor in used:
            swizzles[address].add(int(fields) >> 62 & 3)
    return sorted(address for address, kinds in swizzles.items() if len(kinds) > 1)
