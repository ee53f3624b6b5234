"""Turns LLVM IR into code that this process can call, once for each graph."""

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from ..graph import Graph
from ..kernels import Plan
from ..plan import make_plan
from .driver import Source, generate
from .target import Target, host

_CACHED_PROGRAMS = 64
_ENTRY = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 6)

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
    engine: Any  # owns the memory that `run` points into


def compile_graph(graph: Graph, threads: int) -> Program:
    with _compiling:
        return _compile(graph, threads, host())


@functools.lru_cache(_CACHED_PROGRAMS)
def _compile(graph: Graph, threads: int, target: Target) -> Program:
    plan = make_plan(graph)
    source = generate(plan, target, threads)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # A context of its own lets LLVM free all that it made when the program leaves the cache. It must outlive
    # the engine, and the garbage collector would take the two in any order.
    context = llvm.create_context()
    engine = llvm.create_mcjit_compiler(_parse(source, target, context), _machine(target))
    weakref.finalize(engine, lambda _: None, context).atexit = False
    engine.finalize_object()
    return Program(plan, source, _ENTRY(engine.get_function_address("run")), engine)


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
