"""From LLVM assembly to a function in this process."""

from __future__ import annotations

import ctypes
import enum
import functools
import itertools
import threading
from dataclasses import dataclass
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from robustune.compiler import cache

_LOCK = threading.Lock()  # LLVM's contexts are not safe across threads
_NAMES = itertools.count()
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3, ctypes.c_int64)


class Effort(enum.Enum):
    """How much LLVM optimises."""

    TIDY = enum.auto()  # enough for a graph that is already simplified and in lanes
    LOOPS = enum.auto()  # the usual passes, which vectorise loops
    EVERYTHING = enum.auto()  # straight code too, which takes too long if there is much of it


@dataclass(frozen=True)
class Target:
    """A processor, as LLVM names it."""

    triple: str
    cpu: str
    features: str

    @property
    def architecture(self) -> str:
        return self.triple.split("-")[0].replace("arm64", "aarch64")

    @property
    def width(self) -> int:
        """Doubles in a vector register."""
        features = self.features.split(",")
        return 8 if "+avx512f" in features else 4 if "+avx" in features else 2

    @property
    def registers(self) -> int:
        return 32 if self.width == 8 or self.architecture == "aarch64" else 16


@functools.cache
def host() -> Target:
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@dataclass(frozen=True)
class Function:
    call: Any
    library: Any  # the code is unloaded when this is dropped


@functools.lru_cache(maxsize=256)
def load(assembly: str, target: Target, effort: Effort) -> Function:
    """The module's `run`, from the disk cache if it is there."""
    key = repr((assembly, target, effort, llvmlite.__version__, llvm.llvm_version_info))
    with _LOCK:
        jit = _jit()
        code = cache.fetch(key, lambda: object_code(assembly, target, effort))
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        library = builder.export_symbol("run").link(jit, f"kernel{next(_NAMES)}")
    return Function(_SIGNATURE(library["run"]), library)


def object_code(assembly: str, target: Target, effort: Effort) -> bytes:
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="default"
    )
    context = llvm.create_context()
    with llvm.parse_assembly(assembly, context) as module:
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = True
        options.slp_vectorization = effort is Effort.EVERYTHING
        options.loop_unrolling = False
        builder = llvm.create_pass_builder(machine, options)
        passes = builder.getModulePassManager()
        if effort is Effort.TIDY:
            passes = llvm.create_new_module_pass_manager()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
        passes.run(module, builder)
        return machine.emit_object(module)


@functools.cache
def _jit() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # JITLink keeps code and constants together. The default linker may not, and then aborts.
    return llvm.create_lljit_compiler(use_jit_link=True)
