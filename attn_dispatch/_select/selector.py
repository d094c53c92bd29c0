"""Judges every kernel against a problem and picks one for each direction."""

import operator
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from attn_dispatch._contract.errors import (
    BackendUnavailable,
    NoBackendError,
    describe,
    is_fault,
)
from attn_dispatch._contract.kernel import Backend, Direction, Kernel, KernelId, Problem, Rank
from attn_dispatch._select import registry, tuning
from attn_dispatch._select.choice import Choice, Verdict, pairs
from attn_dispatch._select.override import Conditions, parse
from attn_dispatch._select.software import installed_version

UNPAIRED = "does not share the forward's LSE: one of them rounds its scores"


def _version_reasons(kernel: Kernel) -> Iterator[str]:
    for package, specifier in kernel.requires.items():
        version = installed_version(package)
        if version is None:
            yield f"needs {package}{specifier}, which is not installed"
        elif not SpecifierSet(specifier).contains(Version(version).base_version):
            yield f"needs {package}{specifier}, not {version}"


def _in_words(sizes: Container[int]) -> str:
    if not isinstance(sizes, range) or not sizes:
        return str(sizes)
    return f"{sizes[0]} to {sizes[-1]}" + (f" in steps of {sizes.step}" if sizes.step != 1 else "")


def _permission_reasons(permission: str, problem: Problem) -> Iterator[str]:
    # Registration sees this too, unless the op came later than the kernel.
    if permission not in registry.op_spec(problem.op).permissions:
        raise ValueError(f"{problem.op} has no permission {permission!r}")
    if permission not in problem.permissions:
        yield f"needs `{permission}=True`"
    if problem.gradients:
        yield f"gradients are wanted, and `{permission}` holds only without them"


def _limit_reasons(kernel: Kernel, problem: Problem) -> Iterator[str]:
    if kernel.permission is not None:
        yield from _permission_reasons(kernel.permission, problem)
    if problem.dtype not in kernel.dtypes:
        yield f"takes {', '.join(sorted(map(str, kernel.dtypes)))}, not {problem.dtype}"
    sizes = kernel.head_sizes
    if sizes is not None and problem.head_size not in sizes:
        yield f"takes head sizes {_in_words(sizes)}, not {problem.head_size}"
    undeclared = problem.options.difference(kernel.options)
    if kernel.direction == "backward":
        undeclared -= {"return_stats"}
        for name in registry.op_spec(problem.op).names("bias"):
            if name in problem.gradients and f"grad:{name}" not in kernel.options:
                yield f"computes no gradient for `{name}`"
    elif problem.gradients and not kernel.private_lse and "return_lse" not in kernel.options:
        yield "writes no LSE, which a backward needs"
    for name in sorted(undeclared):
        if name == "return_lse" and kernel.direction == "backward":
            yield "takes no gradient through the LSE"
        else:
            turned_off = getattr(problem.args, name, None) is False
            yield f"does not support `{name}{'=False' if turned_off else ''}`"
    if kernel.private_lse and "return_stats" in problem.options:
        yield "its statistics come from rounded scores"
    if problem.deterministic and not kernel.deterministic:
        yield "is not deterministic, and torch.use_deterministic_algorithms is on"


def _unavailable(failure: BackendUnavailable) -> tuple[str, ...]:
    return (f"{failure.reason} ({failure.fix})" if failure.fix else failure.reason,)


def _judge(
    backend: Backend, identity: KernelId, problem: Problem, forced: bool, elsewhere: bool
) -> Verdict:
    kernel = backend.kernels_by_id[identity]
    verdict = Verdict(backend.name, kernel.direction, kernel=kernel, identity=identity)
    targets = [target for target in kernel.targets if target.matches(problem.device)]
    if not targets:
        wanted = " or ".join(str(target) for target in kernel.targets if not target.emulated)
        return replace(verdict, reasons=(f"runs on {wanted}, not on {problem.device}",))
    if not forced and all(target.emulated for target in targets):
        return replace(verdict, reasons=("is interpreted here, so it runs only when named",))
    verdict = replace(verdict, suits_device=True)
    # Without its software, an extra is neither a fault nor the cause of a slow call.
    needed = not backend.optional
    if not elsewhere and (failure := registry.missing_software(backend)):
        return replace(verdict, reasons=_unavailable(failure), suits_device=needed, broken=needed)
    try:
        if not elsewhere and (outdated := tuple(_version_reasons(kernel))):
            return replace(verdict, reasons=outdated, suits_device=needed, broken=needed)
        reasons = tuple(_limit_reasons(kernel, problem))
        # A plugin's own check may rely on its declared limits, so it runs only within them.
        if not reasons and kernel.check is not None:
            objections = kernel.check(problem)
            reasons = (objections,) if isinstance(objections, str) else tuple(map(str, objections))
        if reasons:
            return replace(verdict, reasons=reasons)
        if not elsewhere and (failure := registry.load_failures.get(backend)):
            return replace(verdict, reasons=_unavailable(failure), broken=True)
        rank = kernel.rank(problem) if callable(kernel.rank) else kernel.rank
        caveat = rank.reason if isinstance(rank, Rank) else ""
        return replace(verdict, rank=operator.index(rank), caveat=caveat)
    except BaseException as error:
        if not is_fault(error):
            raise
        return replace(verdict, reasons=(f"its limits are faulty: {describe(error)}",), broken=True)


def _verdicts(
    problem: Problem, direction: Direction, conditions: Conditions, elsewhere: bool
) -> list[Verdict]:
    """Every verdict for one direction, the most preferred first."""
    verdicts = []
    catalog, allowed = conditions.catalog, parse(conditions.request, conditions.catalog)
    for name, backend in catalog.backends().items():
        kernels = [
            kernel
            for kernel in backend.kernels_by_id
            if (kernel.op, kernel.direction) == (problem.op, direction)
            and kernel not in catalog.withheld
        ]
        if allowed is not None and name not in allowed:
            verdicts.append(Verdict(name, direction, (f"only {','.join(allowed)} is allowed",)))
        elif not kernels:
            verdicts.append(Verdict(name, direction, (f"has no {direction} for {problem.op}",)))
        else:
            verdicts += [
                _judge(backend, k, problem, allowed is not None, elsewhere) for k in kernels
            ]
    for plugin in catalog.plugins:
        if plugin.failure and (allowed is None or plugin.name in allowed):
            reasons = _unavailable(plugin.failure)
            verdicts.append(Verdict(plugin.name, direction, reasons, broken=True))
    place = {name: position for position, name in enumerate(allowed or ())}
    return sorted(verdicts, key=lambda v: (bool(v.reasons), place.get(v.backend, 0), -v.rank))


def choose(
    problem: Problem,
    conditions: Conditions,
    *,
    backward_only: bool = False,
    elsewhere: bool = False,
) -> Choice:
    """`elsewhere` asks about another machine, whose software is taken to be installed."""
    forwards: Sequence[Verdict]
    backwards: Sequence[Verdict]
    forwards = [] if backward_only else _verdicts(problem, "forward", conditions, elsewhere)
    backwards = _verdicts(problem, "backward", conditions, elsewhere) if problem.gradients else []
    if problem.gradients:
        unpaired = ("no allowed backward pairs with it",)
        forwards = [
            f if f.reasons or any(pairs(f, b) for b in backwards) else replace(f, reasons=unpaired)
            for f in forwards
        ]
    measured = None
    if forwards or backward_only:
        forwards, backwards, measured = tuning.reordered(problem, conditions, forwards, backwards)
    forward = next((verdict for verdict in forwards if not verdict.reasons), None)
    if forward or backward_only:
        backwards = [
            b if b.reasons or pairs(forward, b) else replace(b, reasons=(UNPAIRED,))
            for b in backwards
        ]
    backward = next((verdict for verdict in backwards if not verdict.reasons), None)
    served = forward or backward_only
    if served and not elsewhere:
        backends = conditions.catalog.backends()
        if not all(registry.loads(backends[v.backend]) for v in (forward, backward) if v):
            return choose(problem, conditions, backward_only=backward_only)
    spec = registry.op_spec(problem.op)
    remark = spec.describe(problem.args) if spec.describe else ""
    verdicts = (*forwards, *backwards)
    return Choice(problem, verdicts, forward, backward if served else None, remark, measured)


def require(choice: Choice) -> None:
    if choice.forward or choice.backward:
        return
    if not choice.verdicts:
        raise NoBackendError("no plugin was found. Install the package: `pip install .`")
    raise NoBackendError(f"no allowed backend can serve {choice}")
