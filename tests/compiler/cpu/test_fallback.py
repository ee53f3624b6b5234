"""Where native code cannot run, the array engine does. Each case has a process of its own to crash."""

import json
import sys

import numpy as np
import pytest

from anymlp.compiler.cpu import executable, jit
from anymlp.compiler.graph import NotCompilable
from tests.compiler.support import compiled
from tests.support import run_python

EVERY_USE = """
import json, numpy as np, anymlp

X = np.random.default_rng(0).standard_normal((40, 3))
smooth = anymlp.Activation("smooth", lambda xp, z: xp.hypot(z, xp.ones_like(z)), lambda xp, z, a: z / a)

def use(engine):
    net = anymlp.MLP([3, 4, 2], activation=smooth, members=2, seed=0)
    history = net.fit(X, X[:, :2], epochs=2, validation=0.2, engine=engine)
    questions = [net.predict, net.logits, net.predict_members, net.jacobian]
    return history, [ask(rows, engine=engine).tolist() for ask in questions for rows in (X, X[:1])]

(history, answers), (_, expected) = use("auto"), use("array")
assert answers == expected
try:
    use("compiled")
except ValueError as error:
    print(json.dumps([history.engine, history.engine_reason, str(error)]))
"""

NO_EXECUTABLE_MEMORY = """
import ctypes
PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (REFUSE_EXEC_GAIN, 0, 0, 0))):
    print("null")
    sys.exit()
"""

BROKEN_LLVMLITE = """
import ctypes
class Library(ctypes.CDLL):
    def __init__(self, name, *args, **options):
        super().__init__(name and name.replace("llvmlite", "absent"), *args, **options)
ctypes.CDLL = Library
"""

NO_HYPOT = """
from anymlp.compiler.cpu import elementary
call = elementary.c_library
elementary.c_library = lambda name, *args: call("absent_" + name, *args)
"""


@pytest.mark.parametrize(
    ("obstacle", "reason"),
    [
        pytest.param(
            NO_EXECUTABLE_MEMORY,
            "may not map executable memory",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="needs prctl"),
        ),
        ("sys.modules['llvmlite'] = None", "llvmlite cannot be loaded"),
        (BROKEN_LLVMLITE, "llvmlite cannot be loaded"),
        (NO_HYPOT, "C library has no absent_hypotf"),
    ],
    ids=["no executable memory", "no llvmlite", "a broken llvmlite", "no hypotf"],
)
def test_the_array_engine_takes_over_and_says_why(obstacle, reason):
    outcome = json.loads(run_python(obstacle + EVERY_USE))
    if outcome is None:
        pytest.skip("needs Linux 6.3")
    engine, given_reason, refusal = outcome
    assert engine == "array"
    assert reason in given_reason
    assert reason in refusal


def test_the_c_functions_that_llvm_itself_may_call_are_checked_too(monkeypatch):
    known = jit.llvm.address_of_symbol
    monkeypatch.setattr(jit.llvm, "address_of_symbol", lambda name: None if name == "floorf" else known(name))
    monkeypatch.setattr(jit, "_find_or_compile", jit._compile.__wrapped__)  # no cache may keep the refusal
    with pytest.raises(NotCompilable, match="has no floorf"):
        compiled(lambda xp, x: xp.floor(x), np.float32([1.5]))
    assert compiled(lambda xp, x: xp.floor(x), np.float64([1.5])) == [1]


def test_an_unknown_layout_of_numpys_arrays_is_refused(monkeypatch):
    monkeypatch.setattr(executable, "_DATA_FIELD", executable._DATA_FIELD + 8)
    with pytest.raises(NotCompilable, match="data pointer"):
        compiled(lambda xp, x: -x, np.ones(1))
