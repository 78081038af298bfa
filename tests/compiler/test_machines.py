"""Other processors, and the cache on disk."""

import platform
import subprocess
import sys

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
import pytest
from agreement import assert_agrees, normal

from robustune import compiler
from robustune.compiler import cache, machine


def workload(x, W):
    def step(x, _):
        return jnp.tanh(W @ x) + jnp.sin(5 * x) * jnp.exp(-(x**2)) / 9 + jnp.floor(
            x[x.argmax()]
        ) / 99, None

    return jax.grad(lambda x: jax.lax.scan(step, x, length=5)[0].sum())(x)


def pretend(monkeypatch, cpu, features):
    target = machine.Target(machine.host().triple, cpu, features)
    monkeypatch.setattr(machine, "host", lambda: target)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")
@pytest.mark.parametrize("count", [1, 3, 70])
def test_code_for_older_processors_agrees_with_this_one_and_with_xla(monkeypatch, count):
    args, older = (normal(count, 24), normal(24, 24) / 9), [("x86-64", "")]
    older += [("haswell", "+avx,+avx2,+fma")] * ("+avx2" in machine.host().features)
    assert_agrees(workload, *args, axes=(0, None))
    expected = compiler.compile(workload, (0, None))(*args)
    for cpu, features in older:
        pretend(monkeypatch, cpu, features)
        found = compiler.compile(workload, (0, None))(*args)
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-13 * abs(expected).max())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")
def test_code_laid_out_for_avx_512_agrees(monkeypatch):
    """Eight lanes and 32 registers' worth of tiles, on whatever this processor has."""
    monkeypatch.setattr(machine.Target, "width", 8)
    assert_agrees(workload, normal(70, 24), normal(24, 24) / 9, axes=(0, None))
    assert_agrees(workload, normal(70, 3), normal(3, 3), axes=(0, None))


def test_a_change_of_processor_is_a_new_entry(monkeypatch, tmp_path):
    monkeypatch.setenv("ROBUSTUNE_CACHE", str(tmp_path))
    for cpu in (machine.host().cpu, "generic"):
        pretend(monkeypatch, cpu, machine.host().features)
        assert compiler.compile(lambda x: x * 17.25, (None,))(2.0) == 34.5
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:40] + b"?" + b[41:]]
)
def test_a_damaged_entry_is_built_again(monkeypatch, tmp_path, damage):
    monkeypatch.setenv("ROBUSTUNE_CACHE", str(tmp_path))
    code = bytes(100)
    assert cache.fetch("key", lambda: code) == code
    [path] = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.fetch("key", lambda: code) == code
    assert cache.fetch("key", lambda: pytest.fail("it should be in the cache")) == code


def test_the_cache_is_optional_and_bounded(monkeypatch, tmp_path):
    monkeypatch.setenv("ROBUSTUNE_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "MOST_BYTES", 1000)
    for key in "abcdefgh":
        cache.fetch(key, lambda: bytes(300))
    assert len(list(tmp_path.iterdir())) == 3
    monkeypatch.setenv("ROBUSTUNE_CACHE", str(next(tmp_path.iterdir()) / "under a file"))
    assert cache.fetch("key", lambda: b"code") == b"code"


def test_processes_may_share_a_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ROBUSTUNE_CACHE", str(tmp_path))
    script = (
        "from robustune import compiler\n"
        "print(sum(compiler.compile(lambda x: x * i, (None,))(2.0) for i in range(20)))"
    )
    runs = [
        subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(3)
    ]
    np.testing.assert_array_equal([float(run.communicate()[0]) for run in runs], 380)
    assert len(list(tmp_path.iterdir())) == 20


FRAGMENTED = """
import mmap, random, numpy as np, jax.numpy as jnp
from robustune import compiler
random.seed(1)
held = []
for i in range(300):
    held += [mmap.mmap(-1, 4096) for _ in range(30)]
    held += [mmap.mmap(-1, 2**32, mmap.MAP_PRIVATE, prot=0) for _ in range(i % 20 == 0)]
    for _ in range(3):
        held.pop(random.randrange(len(held)))
    assert compiler.compile(lambda x: jnp.cos(x) * (i + 1.5), (0,))(np.zeros(5))[0] == i + 1.5
"""


@pytest.mark.skipif(sys.platform != "linux", reason="lays out Linux's address space")
def test_code_reaches_its_constants_when_free_pages_lie_gigabytes_apart():
    assert subprocess.run([sys.executable, "-c", FRAGMENTED]).returncode == 0


TARGETS = {  # and their numbers in an ELF header
    62: machine.Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f"),
    183: machine.Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
}


@pytest.mark.parametrize("number", TARGETS, ids=lambda number: TARGETS[number].architecture)
@pytest.mark.parametrize("count", [1, 3, 70])
def test_code_for_other_processors_is_emitted(monkeypatch, count, number):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    emitted = []

    def emit_only(*args):
        emitted.append(machine.object_code(*args))
        return machine.Function(None, None)

    monkeypatch.setattr(machine, "host", lambda: TARGETS[number])
    monkeypatch.setattr(machine, "load", emit_only)
    for size in (3, 24):
        compiler.compile(workload, (0, None)).bind(normal(count, size), normal(size, size))
    assert [(code[:4], code[18]) for code in emitted] == [(b"\x7fELF", number)] * 2
