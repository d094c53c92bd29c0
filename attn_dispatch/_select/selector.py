"""Judges every kernel against a problem and picks one for each direction."""

import functools
import importlib
import importlib.metadata
import operator
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from attn_dispatch._contract.errors import (
    BackendUnavailable,
    NoBackendError,
    describe,
    is_fault,
)
from attn_dispatch._contract.kernel import Backend, Direction, Kernel, KernelId, Problem, Rank
from attn_dispatch._select import registry
from attn_dispatch._select.override import Conditions, parse

UNPAIRED = "does not share the forward's LSE: one of them rounds its scores"


@dataclass(frozen=True)
class Verdict:
    """One kernel's answer to a problem. It is eligible when there are no reasons.

    `backend`, `direction`, `reasons` and `caveat` are public; the rest serves the selector.
    """

    backend: str
    direction: Direction
    reasons: tuple[str, ...] = ()
    kernel: Kernel | None = None
    rank: int = 0
    suits_device: bool = False
    """Made for the problem's device, whatever else stands in its way."""
    broken: bool = False
    """It could have served, but its plugin or software does not work."""
    identity: KernelId | None = None
    caveat: str = ""
    """Why an eligible kernel ranks low here."""

    @property
    def label(self) -> str:
        return self.identity.label if self.identity else self.backend


@dataclass(frozen=True)
class Choice:
    """The outcome of selection. Printing it shows every verdict."""

    problem: Problem
    verdicts: tuple[Verdict, ...]
    forward: Verdict | None
    backward: Verdict | None
    remark: str = ""
    """How the op understood the call."""

    @property
    def backend(self) -> str | None:
        """The forward's backend, or None if nothing can serve the call."""
        return self.forward.backend if self.forward else None

    @property
    def backward_backend(self) -> str | None:
        """The backward's backend; None also when no gradient is wanted."""
        return self.backward.backend if self.backward else None

    @property
    def capturable(self) -> bool:
        """Whether every chosen kernel says that it can be replayed from a CUDA graph."""
        return all(v.kernel.capturable for v in (self.forward, self.backward) if v and v.kernel)

    def outcome(self, verdict: Verdict) -> str:
        if verdict is self.forward or verdict is self.backward:
            return "chosen"
        if verdict.reasons:
            return "declined: " + "; ".join(verdict.reasons)
        return f"eligible, but {verdict.caveat}" if verdict.caveat else "eligible"

    @property
    def summary(self) -> str:
        problem = self.problem
        facts = [
            str(problem.dtype),
            f"shape {list(problem.args[0].shape)}",
            *sorted(problem.options | problem.permissions),
        ]
        remark = f"; {self.remark}" if self.remark else ""
        return f"{problem.op} on {problem.device}: {', '.join(facts)}{remark}"

    def __str__(self) -> str:
        lines = [f"  {v.direction} {v.label}: {self.outcome(v)}" for v in self.verdicts]
        return "\n".join([self.summary, *lines])


@functools.cache
def _installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        pass
    try:  # Vendors ship one module under several distribution names.
        return str(importlib.import_module(package.replace("-", "_")).__version__)
    except (ImportError, AttributeError):
        return None


def _version_reasons(kernel: Kernel) -> Iterator[str]:
    for package, specifier in kernel.requires.items():
        version = _installed_version(package)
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
    if not elsewhere and (failure := registry.missing_software(backend)):
        return replace(verdict, reasons=_unavailable(failure), broken=True)
    try:
        if not elsewhere and (outdated := tuple(_version_reasons(kernel))):
            return replace(verdict, reasons=outdated, broken=True)
        reasons = tuple(_limit_reasons(kernel, problem))
        # A plugin's own check may rely on its declared limits, so it runs only within them.
        if not reasons and kernel.check is not None:
            objections = kernel.check(problem)
            reasons = (objections,) if isinstance(objections, str) else tuple(map(str, objections))
        if reasons:
            return replace(verdict, reasons=reasons)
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


def _pairs(forward: Verdict | None, backward: Verdict) -> bool:
    if backward.reasons or backward.kernel is None:
        return False
    if forward and forward.kernel and forward.kernel.private_lse:
        return backward.kernel.private_lse and backward.backend == forward.backend
    return not backward.kernel.private_lse


def choose(
    problem: Problem,
    conditions: Conditions,
    *,
    backward_only: bool = False,
    elsewhere: bool = False,
) -> Choice:
    """`elsewhere` asks about another machine, whose software is taken to be installed."""
    forwards = [] if backward_only else _verdicts(problem, "forward", conditions, elsewhere)
    backwards = _verdicts(problem, "backward", conditions, elsewhere) if problem.gradients else []
    if problem.gradients:
        unpaired = ("no allowed backward pairs with it",)
        forwards = [
            f if f.reasons or any(_pairs(f, b) for b in backwards) else replace(f, reasons=unpaired)
            for f in forwards
        ]
    forward = next((verdict for verdict in forwards if not verdict.reasons), None)
    if forward or backward_only:
        backwards = [
            b if b.reasons or _pairs(forward, b) else replace(b, reasons=(UNPAIRED,))
            for b in backwards
        ]
    backward = next((verdict for verdict in backwards if not verdict.reasons), None)
    served = forward or backward_only
    spec = registry.op_spec(problem.op)
    remark = spec.describe(problem.args) if spec.describe else ""
    return Choice(problem, (*forwards, *backwards), forward, backward if served else None, remark)


def require(choice: Choice) -> None:
    if choice.forward or choice.backward:
        return
    if not choice.verdicts:
        raise NoBackendError("no plugin was found. Install the package: `pip install .`")
    raise NoBackendError(f"no allowed backend can serve {choice}")
