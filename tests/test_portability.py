"""The package where POSIX's modules and ways of starting a process are missing, as on Windows."""

import json

from helpers import python

WITHOUT_POSIX = """
import importlib, importlib.util, multiprocessing, os, pkgutil, signal, sys
import torch._dynamo, typer  # They tell the systems apart by name.

for name in ("fcntl", "resource", "pwd", "grp", "termios", "multiprocessing.forkserver"):
    sys.modules[name] = None
for name in ("SIGALRM", "SIGHUP", "SIGUSR1", "alarm"):
    vars(signal).pop(name, None)
for name in ("fork", "getuid", "sched_getaffinity"):
    vars(os).pop(name, None)
vars(multiprocessing).pop("forkserver", None)
for name in ("fork", "forkserver"):
    multiprocessing.context._concrete_contexts.pop(name, None)
multiprocessing.get_all_start_methods = lambda: ["spawn"]
multiprocessing.set_start_method("spawn")

import attn_dispatch

for module in pkgutil.walk_packages(attn_dispatch.__path__, "attn_dispatch."):
    if not any(optional in module.name for optional in ("transformers", "diffusers", "test_")):
        importlib.import_module(module.name)
assert not any("import" in backend.reason for backend in attn_dispatch.backends() if backend.reason)
attn_dispatch.cli.main(sys.argv[1:])
"""


def test_every_module_imports_and_a_benchmark_runs():
    words = "bench floyd --shape n=4 --backend reference --mode forward --device cpu --json"
    done = python("-c", WITHOUT_POSIX, *words.split())
    assert done.returncode == 0, done.stderr
    assert [row["status"] for row in json.loads(done.stdout)["rows"]] == ["ok"]
