"""The matrix of op x case x backend x device x dtype x direction, and how a cell is run."""

import concurrent.futures
import itertools
import multiprocessing
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Literal

import torch

from attn_dispatch._contract import checks
from attn_dispatch._contract.case import Case, Maker
from attn_dispatch._contract.errors import BackendWarning, describe
from attn_dispatch._contract.kernel import Direction, Kernel, KernelId
from attn_dispatch._select import override, registry
from attn_dispatch._select.choice import Choice, Verdict
from attn_dispatch._select.selector import UNPAIRED
from attn_dispatch.testing._random_cases import random_case, random_cases
from attn_dispatch.testing._verify import Trial
from attn_dispatch.testing.cases import cases_of

Status = Literal["passed", "interpreted", "declined", "no-hardware", "failed"]
_DIRECTIONS: tuple[Direction, ...] = ("forward", "backward")


@dataclass(frozen=True)
class Cell:
    """One test of the suite: a case on one backend and device, in one dtype and direction."""

    op: str
    case: str
    backend: str
    device: str
    """A torch device; empty where the machine has none for this backend."""
    dtype: str
    direction: Direction
    permission: str = ""
    """The call gives it, and only the kernels that need it run."""

    def __str__(self) -> str:
        return "-".join(filter(None, astuple(self)))


@dataclass(frozen=True)
class Outcome:
    """What came of a cell."""

    cell: Cell
    status: Status
    """A pass under an interpreter or on a pretended device is "interpreted", not "passed"."""
    reason: str = ""
    """Why it was declined, or how it failed."""


def _torch_devices(only: str | None) -> list[torch.device]:
    present = [
        torch.device("cpu") if record.type == "cpu" else torch.device(record.type, record.index)
        for record in registry.devices_of()
    ]
    if only is None:  # One of each model is enough.
        models = {(d.type, registry.device_record(d).name): d for d in reversed(present)}
        return list(reversed(models.values()))
    names = {name: device for device in reversed(present) for name in (device.type, str(device))}
    return [names[checks.one_of("device", only, sorted(names))]]


def _kernels(backend: str, op: str) -> list[Kernel]:
    record = registry.backends().get(backend)
    return [kernel for kernel in record.kernels if kernel.op == op] if record else []


def _runs(case: Case, permissions: Sequence[str]) -> list[tuple[Direction, str]]:
    """A case's directions, each with a permission or "", for kernels that need `permissions`."""
    plain = () if case.permission else _DIRECTIONS[: 1 if case.forward_only else 2]
    given = [name for name in permissions if case.permission in (None, name)]
    return [*((direction, "") for direction in plain), *(("forward", name) for name in given)]


def cells(
    *,
    backend: str | None = None,
    device: str | None = None,
    op: str | None = None,
    quick: bool = False,
    random: int = 0,
    permission: str | None = None,
) -> list[Cell]:
    """The cells for this machine. `backend` may be a comma-separated list.

    `random` asks for that many seeded random cases of each built-in op in place of its own.
    `permission` keeps only the cells of the kernels that need it.
    """
    if permission is not None:
        known = {name for spec in registry.ops().values() for name in spec.permissions}
        checks.one_of("permission", permission, sorted(known))
    backends = override.parse(backend) or registry.backends()
    specs = registry.ops().values() if op is None else [registry.op_spec(op)]
    devices, found = _torch_devices(device), []
    for spec, name in itertools.product(specs, backends):
        kernels = [k for k in _kernels(name, spec.name) if permission in (None, k.permission)]
        targets = [target for kernel in kernels for target in kernel.targets]
        needed = sorted({kernel.permission for kernel in kernels if kernel.permission})
        suited = [d for d in devices if any(t.matches(registry.device_record(d)) for t in targets)]
        if targets and not suited:
            found += [Cell(spec.name, "", name, "", "", direction) for direction in _DIRECTIONS]
            found += [Cell(spec.name, "", name, "", "", "forward", given) for given in needed]
        cases = random_cases(spec.name, random) if random else cases_of(spec)
        for place, case in itertools.product(suited, cases):
            if (quick and not case.quick) or (case.large and place.type == "cpu"):
                continue
            found += [
                Cell(spec.name, case.name, name, str(place), str(dtype).split(".")[1], *run)
                for dtype in case.dtypes
                for run in _runs(case, needed)
                if not (place.type == "mps" and dtype == torch.float64)
            ]
    return [cell for cell in found if permission in (None, cell.permission)]


def _refusal(own: Sequence[Verdict]) -> str:
    """That of the kernel which came closest. One that needs a permission has cells of its own."""
    closest = min(own, key=lambda v: (bool(v.kernel and v.kernel.permission), len(v.reasons)))
    return "; ".join(closest.reasons)


def _failure(error: Exception) -> str:
    if isinstance(error, AssertionError):
        return str(error) or "an assertion failed"
    return describe(error)


def _verify(
    trial: Trial, cell: Cell, choice: Choice, verdict: Verdict, allowed: list[str]
) -> Status:
    """Run and judge the kernel of `verdict`, which is the one chosen."""
    assert verdict.kernel is not None
    calls, trial.error_rule = [trial.call], verdict.kernel.error_rule
    if cell.direction == "forward" and not trial.call.get("return_stats"):
        with_lse = {**trial.call, "return_lse": True}
        if other := trial.explain(allowed, return_lse=True).forward:
            calls = [with_lse] if other.kernel is verdict.kernel else [trial.call, with_lse]
    device = choice.problem.device
    emulated = trial.make.device in registry.pretended or all(
        target.emulated for target in verdict.kernel.targets if target.matches(device)
    )
    chosen = [v.kernel for v in (choice.forward, choice.backward) if v and v.kernel]
    fast_hardware = not emulated and not registry.backends()[cell.backend].fallback
    for call in calls:
        trial.call = call
        results = trial.run_watched(allowed)
        trial.judge(results)
        if fast_hardware and call is calls[0] and all(kernel.deterministic for kernel in chosen):
            trial.assert_repeats(allowed, results)
    # A fast kernel that does not say whether it can be captured is expected to.
    captures = choice.capturable or (
        fast_hardware and all(k.capturable is not False for k in chosen)
    )
    on_gpu = device.type == "cuda" and not emulated
    if trial.case.replay and captures and on_gpu and choice.backend == cell.backend:
        trial.assert_replays(allowed)
    return "interpreted" if emulated else "passed"


def _run(cell: Cell, case: Case) -> Outcome:
    """Run each of the backend's eligible kernels, by withholding those that have had their turn."""
    train = cell.direction == "backward"
    # A backward needs some forward, which a backend need not have itself.
    fallbacks = [name for name, backend in registry.backends().items() if backend.fallback]
    allowed = [cell.backend, *(fallbacks if train else ())]
    kernels = registry.backends()[cell.backend].kernels_by_id if cell.permission else {}
    done: list[KernelId] = [i for i, k in kernels.items() if k.permission != cell.permission]
    others = len(done)
    outcome, deterministic = None, False
    while True:
        trial = Trial(cell.op, case, Maker(getattr(torch, cell.dtype), cell.device), train=train)
        trial.deterministic = deterministic
        if cell.permission:
            trial.call[cell.permission] = True
        with registry.withholding(done):
            choice = trial.explain(allowed)
            own = [
                v
                for v in choice.verdicts
                if (v.backend, v.direction) == (cell.backend, cell.direction)
            ]
            verdict = choice.backward if train else choice.forward
            if verdict and verdict.identity and verdict.backend == cell.backend:
                try:
                    status = _verify(trial, cell, choice, verdict, allowed)
                except Exception as error:
                    which = (
                        f"{verdict.label}: " if verdict.identity.variant or done[others:] else ""
                    )
                    return Outcome(cell, "failed", which + _failure(error))
                done.append(verdict.identity)
                outcome = Outcome(cell, status)
                if len(own) == 1:
                    return outcome
                continue
        outcome = outcome or Outcome(cell, "declined", _refusal(own))
        # A backward that pairs only with a lesser forward gets its turn when that one is chosen.
        waiting = any(v.reasons == (UNPAIRED,) and v.kernel and v.kernel.private_lse for v in own)
        if (
            waiting
            and choice.backend == cell.backend
            and choice.forward
            and choice.forward.identity
        ):
            done.append(choice.forward.identity)
            continue
        # A kernel's own check may admit it in deterministic mode alone.
        if deterministic or not any(
            v.kernel and v.kernel.deterministic and v.kernel.check for v in own
        ):
            return outcome
        deterministic = True


def _case_of(cell: Cell) -> Case:
    for case in cases_of(registry.op_spec(cell.op)):
        if case.name == cell.case:
            return case
    return random_case(cell.op, int(cell.case.removeprefix("random_")), cell.permission)


def run_cell(cell: Cell, case: Case | None = None) -> Outcome:
    """Run one cell, on its op's case of that name unless `case` is given."""
    if not cell.device:
        targets = {
            str(t) for k in _kernels(cell.backend, cell.op) for t in k.targets if not t.emulated
        }
        return Outcome(cell, "no-hardware", f"needs {' or '.join(sorted(targets))}")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", BackendWarning)
            return _run(cell, case or _case_of(cell))
    except Exception as error:
        return Outcome(cell, "failed", _failure(error))


def _run_group(group: Sequence[Cell]) -> list[Outcome]:
    torch.set_num_threads(1)
    outcomes = [run_cell(cell) for cell in group]
    if torch.cuda.is_initialized() and all(outcome.status != "failed" for outcome in outcomes):
        torch.cuda.empty_cache()  # The workers share one card.
    return outcomes


def run_cells(matrix: Sequence[Cell], *, workers: int = 1) -> Iterator[Outcome]:
    """Outcomes as they finish. Worker processes see installed plugins only."""
    if workers == 1:
        yield from map(run_cell, matrix)
        return
    # Both directions go to one worker, since the backward's cell compiles the forward too.
    groups = itertools.groupby(matrix, lambda cell: (cell.op, cell.case, cell.backend, cell.dtype))
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(workers, mp_context=context) as pool:
        jobs = {pool.submit(_run_group, g): g for g in [list(group) for _, group in groups]}
        try:
            for job in concurrent.futures.as_completed(jobs):
                if (error := job.exception()) is None:
                    yield from job.result()
                else:
                    reason = f"a worker died, here or beside it: {describe(error)}"
                    yield from (Outcome(cell, "failed", reason) for cell in jobs[job])
        finally:
            pool.shutdown(cancel_futures=True)
