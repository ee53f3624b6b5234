"""Compiles LLVM IR to code that this process can call, once for each graph."""

import ctypes
import functools
import os
import re
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from ..graph import Graph, NotCompilable
from ..kernels import Plan
from ..plan import make_plan
from .codegen import GeneratedCode, generate
from .target import Target, host

_CACHED_PROGRAMS = 64
# Where the processor has no instruction for one of these intrinsics, LLVM calls the C function of that name.
_MAY_BECOME_A_CALL = re.compile(r"llvm\.(?P<name>ceil|floor|fma|rint|trunc)\.(v\d+)?f(?P<bits>32|64)")

# Threads that want the same program wait for one compilation, and a fork never copies LLVM in mid-work.
_compiling = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


class NativeCode(NamedTuple):
    """A compiled module. Using it takes no call of LLVM, whose lock a fork could copy while it is held."""

    addresses: dict[str, int]  # of the exported functions
    engine: Any  # owns the memory at those addresses


class CpuProgram(NamedTuple):
    """A graph as native code."""

    plan: Plan
    code: GeneratedCode
    native: NativeCode


def compile_graph(graph: Graph, cores: int) -> CpuProgram:
    """Compile a graph, or find it in the cache. Raise NotCompilable if this process could not run it."""
    with _compiling:
        outcome = _compile(graph, cores, host())
    if isinstance(outcome, str):
        raise NotCompilable(outcome)
    return outcome


def compile_module(text: str, target: Target) -> NativeCode:
    """Compile LLVM IR, which may call Python's thread locks."""
    with _compiling:
        for name in re.findall(r"declare \w+ @(PyThread_\w+)", text):
            llvm.add_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)
        return _link(text, target)


@functools.lru_cache(_CACHED_PROGRAMS)
def _compile(graph: Graph, cores: int, target: Target) -> CpuProgram | str:
    """Return the program, or the reason why there is none, which is cached too: every call asks again."""
    if ctypes.sizeof(ctypes.c_void_p) != 8:
        return "the compiler needs a 64-bit Python"
    try:
        llvm.check_jit_execution()  # LLVM itself would go on, and the first call would crash
    except OSError as error:
        return f"this process may not map executable memory ({os.strerror(error.errno or 0)})"
    plan = make_plan(graph)
    code = generate(plan, target, cores)
    try:
        return CpuProgram(plan, code, _link(code.text, target))
    except NotCompilable as error:
        return str(error)


def _link(text: str, target: Target) -> NativeCode:
    # A context of its own lets LLVM free all that it made when the program leaves the cache. It must outlive
    # the engine, and the garbage collector would take the two in any order.
    context = llvm.create_context()
    try:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        module = _parse(text, target, context)
        engine = llvm.create_mcjit_compiler(module, _target_machine(target))
    except RuntimeError as error:
        raise NotCompilable(f"LLVM cannot compile for {target.triple}: {error}") from error
    weakref.finalize(engine, lambda _: None, context).atexit = False
    # LLVM knows the process's symbols once it has an engine. It would link a missing one in silence.
    if missing := sorted(name for name in _c_functions(module) if not llvm.address_of_symbol(name)):
        raise NotCompilable(f"this platform's C library has no {', '.join(missing)}")
    engine.finalize_object()
    exported = re.findall(r"^define void @([\w.]+)", text, re.MULTILINE)
    return NativeCode({name: engine.get_function_address(name) for name in exported}, engine)


def _c_functions(module: Any) -> Iterator[str]:
    """List the functions of the C library that a module's native code may call."""
    for function in module.functions:
        if function.is_declaration and not function.name.startswith("llvm."):
            yield function.name
        elif match := _MAY_BECOME_A_CALL.fullmatch(function.name):
            yield match["name"] + "f" * (match["bits"] == "32")


def assembly(text: str, target: Target) -> str:
    """Compile LLVM IR for any processor, and return the assembly code."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return str(_target_machine(target).emit_assembly(_parse(text, target, llvm.get_global_context())))


def _parse(text: str, target: Target, context: Any) -> Any:
    module = llvm.parse_assembly(text, context)
    module.triple = target.triple
    module.verify()
    return module


def _target_machine(target: Target) -> Any:
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, jit=True
    )
