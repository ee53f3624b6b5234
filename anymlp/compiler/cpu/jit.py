"""Turns LLVM IR into code that this process can call, once for each graph."""

import ctypes
import functools
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from ..graph import Graph, NotCompilable
from ..kernels import Plan
from ..plan import make_plan
from .driver import Source, generate
from .target import Target, host

_CACHED_PROGRAMS = 64
_ENTRY = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5)
_LONE_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# Where the processor has no instruction for one of these intrinsics, LLVM calls the C function of that name.
_MAY_BECOME_A_CALL = re.compile(r"llvm\.(?P<name>ceil|floor|fma|rint|trunc)\.(v\d+)?f(?P<bits>32|64)")

# Threads that want the same program wait for one compilation, and a fork never copies LLVM in mid-work.
_compiling = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


class Program(NamedTuple):
    plan: Plan
    source: Source
    run: Callable[..., None]
    run_alone: Callable[..., None]
    engine: Any  # owns the memory that `run` points into


def compile_graph(graph: Graph, threads: int) -> Program:
    """The graph as machine code. Raises NotCompilable if this process could not run that code."""
    with _compiling:
        outcome = _compile(graph, threads, host())
    if isinstance(outcome, str):
        raise NotCompilable(outcome)
    return outcome


@functools.lru_cache(_CACHED_PROGRAMS)
def _compile(graph: Graph, threads: int, target: Target) -> Program | str:
    """The program, or the reason why there is none, which is cached too: every `predict` asks again."""
    if ctypes.sizeof(ctypes.c_void_p) != 8:
        return "the compiler needs a 64-bit Python"
    try:
        llvm.check_jit_execution()  # LLVM itself would go on, and the first call would crash
    except OSError as error:
        return f"this process may not map executable memory ({os.strerror(error.errno or 0)})"
    plan = make_plan(graph)
    source = generate(plan, target, threads)
    # A context of its own lets LLVM free all that it made when the program leaves the cache. It must outlive
    # the engine, and the garbage collector would take the two in any order.
    context = llvm.create_context()
    try:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        module = _parse(source, target, context)
        engine = llvm.create_mcjit_compiler(module, _machine(target))
    except RuntimeError as error:
        return f"LLVM cannot compile for {target.triple}: {error}"
    weakref.finalize(engine, lambda _: None, context).atexit = False
    # LLVM knows the process's symbols once it has an engine. It would link a missing one in silence.
    if missing := sorted(name for name in _c_functions(module) if not llvm.address_of_symbol(name)):
        return f"this platform's C library has no {', '.join(missing)}"
    engine.finalize_object()
    address = engine.get_function_address
    return Program(plan, source, _ENTRY(address("run")), _LONE_ENTRY(address("run_alone")), engine)


def _c_functions(module: Any) -> Iterator[str]:
    """The functions of the C library that a module's machine code may call."""
    for function in module.functions:
        if function.is_declaration and not function.name.startswith("llvm."):
            yield function.name
        elif match := _MAY_BECOME_A_CALL.fullmatch(function.name):
            yield match["name"] + "f" * (match["bits"] == "32")


def assembly(graph: Graph, target: Target, threads: int = 1) -> str:
    """The machine code for any processor, as text."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return str(
        _machine(target).emit_assembly(
            _parse(generate(make_plan(graph), target, threads), target, llvm.get_global_context())
        )
    )


def _parse(source: Source, target: Target, context: Any) -> Any:
    module = llvm.parse_assembly(source.text, context)
    module.triple = target.triple
    module.verify()
    return module


def _machine(target: Target) -> Any:
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, jit=True
    )
