import os
import subprocess
import sys

import numpy as np
from numba.core import caching

from difftopo._runtime.jit import inlined, kernel, leaf


def test_importing_loads_no_heavy_library():
    heavy = ["matplotlib", "torchdiffeq", "gudhi", "ot", "scipy.sparse", "torch._dynamo", "sympy"]
    heavy += ["numba.cuda", "difftopo.dynamics", "difftopo.graphs", "difftopo.signals"]
    script = f"import sys, difftopo; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_kernels_run_where_no_cache_can_be_written(monkeypatch):
    def refuse(self):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)
    assert kernel(lambda x: x + 1)(1) == 2


def test_a_cached_kernel_notices_a_change_two_imports_away(tmp_path):
    head = "from difftopo._runtime.jit import kernel, leaf\n"
    files = {
        "__init__": "",
        "outer": f"{head}from toy import middle\n@kernel\ndef f(x): return middle.g(x)",
        "middle": f"{head}from toy.inner import STEP\n@leaf\ndef g(x): return x + STEP",
    }
    (tmp_path / "toy").mkdir()
    for name, text in files.items():
        (tmp_path / f"toy/{name}.py").write_text(text)
    script = """
import importlib, pathlib, sys
from difftopo._runtime import sources
for step in (1, 1, 20):
    pathlib.Path("toy/inner.py").write_text(f"STEP = {step}")
    f = importlib.import_module("toy.outer").f
    print(f(100), len(f.stats.cache_hits))
    for name in ("toy", "toy.outer", "toy.middle", "toy.inner"):
        del sys.modules[name]
    sources._read.cache_clear(), sources.sources_digest.cache_clear()
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    printed = subprocess.check_output(
        [sys.executable, "-B", "-c", script], cwd=tmp_path, env=environment, text=True
    )
    assert printed.splitlines() == ["101 0", "101 1", "120 0"]


@inlined
def twice(x):
    return 2 * x


@leaf
def twice_first(values):
    return twice(values[0])


@kernel
def filled(values):
    return np.full(3, twice_first(values))


@kernel
def total(values):
    return filled(values).sum()


def test_only_the_kernel_that_python_calls_becomes_machine_code():
    assert total(np.ones(1)) == 6
    assert not filled.signatures
    for part in (*twice.overloads.values(), *twice_first.overloads.values()):
        assert not part.library.get_pointer_to_function(part.fndesc.llvm_func_name)
    assert filled(np.ones(1)).tolist() == [2, 2, 2]


def test_a_package_may_first_load_in_inference_mode_or_under_the_compiler():
    script = """
import torch, difftopo as dt
with torch.inference_mode():
    dt.simulate, dt.navigate
rho = torch.tensor(28.0, requires_grad=True)
dt.simulate(dt.systems.lorenz, [1, 1, 1], [0, 1], params={"rho": rho}).sum().backward()
assert rho.grad
"""
    compiled = """
import torch, difftopo as dt
embed = torch.compile(lambda x: dt.signals.delay_embedding(x, 2), fullgraph=True, backend="eager")
assert embed(torch.ones(5)).shape == (4, 2)
"""
    for code in (script, compiled):
        subprocess.run([sys.executable, "-c", code], check=True)
