"""Compiles LLVM IR to code that this process can call, once for each graph."""

import contextlib
import ctypes
import functools
import os
import re
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from ..graph import Graph, NotCompilable
from ..kernels import Plan
from ..plan import make_plan
from .codegen import GeneratedCode, generate
from .lock import using_llvm
from .target import Target, host

_CACHED_PROGRAMS = 64
# Where the processor has no instruction for one of these intrinsics, LLVM calls the C function of that name.
_MAY_BECOME_A_CALL = re.compile(r"llvm\.(?P<name>ceil|floor|fma|rint|trunc)\.(v\d+)?f(?P<bits>32|64)")

# LLVM's objects of the modules that are no longer used. The garbage collector runs in any thread and must not
# wait for the lock, so it only lists them here, and the next compilation frees them.
_unused: list[contextlib.ExitStack] = []


class NativeCode:
    """A module of LLVM IR as machine code, which stays valid as long as this object lives."""

    def __init__(self, text: str, target: Target) -> None:
        owned = contextlib.ExitStack()
        weakref.finalize(self, _unused.append, owned).atexit = False
        with using_llvm():
            with contextlib.suppress(IndexError):  # no test beforehand: a signal handler may empty the list
                while True:
                    _unused.pop().close()
            self.addresses = _link(text, target, owned)  # of the exported functions, by name


class CpuProgram(NamedTuple):
    """A graph's plan, its LLVM IR and its machine code."""

    plan: Plan
    code: GeneratedCode
    native: NativeCode


def compile_graph(graph: Graph, cores: int) -> CpuProgram:
    """Compile a graph, or find it in the cache. Raise NotCompilable if this process could not run it."""
    outcome = _find_or_compile(graph, cores, host())
    if isinstance(outcome, str):
        raise NotCompilable(outcome)
    return outcome


@functools.lru_cache(_CACHED_PROGRAMS)
def _find_or_compile(graph: Graph, cores: int, target: Target) -> CpuProgram | str:
    """A hit here takes no lock. Threads that miss together share one compilation, through the inner cache."""
    with using_llvm():
        return _compile(graph, cores, target)


@functools.lru_cache(_CACHED_PROGRAMS)
def _compile(graph: Graph, cores: int, target: Target) -> CpuProgram | str:
    """Return the program, or the reason why there is none. A reason is returned so that it is cached too."""
    if ctypes.sizeof(ctypes.c_void_p) != 8:
        return "the compiler needs a 64-bit Python"
    try:
        llvm.check_jit_execution()  # LLVM itself would go on, and the first call would crash
    except OSError as error:
        return f"this process may not map executable memory ({os.strerror(error.errno or 0)})"
    plan = make_plan(graph)
    code = generate(plan, target, cores)
    try:
        return CpuProgram(plan, code, NativeCode(code.text, target))
    except NotCompilable as error:
        return str(error)


def _link(text: str, target: Target, owned: contextlib.ExitStack) -> dict[str, int]:
    """Compile a module and return its exported addresses. `owned` receives the LLVM objects to free."""
    for name in re.findall(r"declare \w+ @(PyThread_\w+)", text):  # the thread pool sleeps on Python's locks
        llvm.add_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)
    context = owned.enter_context(llvm.create_context())  # the global context would never free its constants
    try:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        module = owned.enter_context(parse(text, target, context))
        machine = owned.enter_context(target_machine(target))
        engine = owned.enter_context(llvm.create_mcjit_compiler(module, machine))
    except RuntimeError as error:
        raise NotCompilable(f"LLVM cannot compile for {target.triple}: {error}") from error
    # LLVM knows the process's symbols once it has an engine. It would link a missing one in silence.
    if hypotf := llvm.address_of_symbol("_hypotf"):  # Windows' name for it
        llvm.add_symbol("hypotf", hypotf)
    if missing := sorted(name for name in _c_functions(module) if not llvm.address_of_symbol(name)):
        raise NotCompilable(f"this platform's C library has no {', '.join(missing)}")
    engine.finalize_object()
    exported = re.findall(r"^define void @([\w.]+)", text, re.MULTILINE)
    return {name: engine.get_function_address(name) for name in exported}


def _c_functions(module: Any) -> Iterator[str]:
    """List the functions of the C library that a module's native code may call."""
    for function in module.functions:
        if function.is_declaration and not function.name.startswith("llvm."):
            yield function.name
        elif match := _MAY_BECOME_A_CALL.fullmatch(function.name):
            yield match["name"] + "f" * (match["bits"] == "32")


def parse(text: str, target: Target, context: Any) -> Any:
    """Parse and verify LLVM IR, and return llvmlite's module."""
    module = llvm.parse_assembly(text, context)
    module.triple = target.triple
    module.verify()
    return module


def target_machine(target: Target) -> Any:
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, jit=True
    )
