"""Runs any function of `xp` and arrays through the compiler."""

import numpy as np

from anymlp.compiler.cpu.machine import Machine
from anymlp.compiler.graph import Role
from anymlp.compiler.namespace import Namespace
from anymlp.compiler.record import Recorder


def record(function, *arrays):
    recorder = Recorder()
    result = function(Namespace(recorder), *(recorder.input(Role.FIXED, a.shape, a.dtype) for a in arrays))
    recorder.input(Role.STREAM, (1,), "int32")
    recorder.input(Role.CARRIED, result.shape, result.dtype)
    return recorder.graph([result])


def compiled(function, *arrays):
    machine = Machine(record(function, *arrays))
    machine.bind(arrays)
    machine.run([np.zeros(1, np.int32)])
    return machine.snapshot()[0]
