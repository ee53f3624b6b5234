"""Calls that change a network take turns, so that none of their changes is lost."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anymlp
from tests.support import run_python

X = np.zeros((4, 1))
CHANGES = {
    "set_weights": lambda net: net.set_weights([[[5.0]]], [[5.0]]),
    "set_parameters": lambda net: net.set_parameters({"biases.0": [[5.0]]}),
    "backward": lambda net: net.backward(X, X - 1, solver=anymlp.SGD(1.25), engine="array"),
    "fit": lambda net: net.fit(X, X + 5, solver=anymlp.SGD(1.0), epochs=1, engine="array"),
}


@pytest.fixture
def net():
    return anymlp.MLP.from_weights([[[0.0]]], [[0.0]])


def test_no_step_of_several_threads_is_lost(net):
    def steps(_):
        for _ in range(200):
            net.backward(X, X - 1, solver=anymlp.SGD(0.25))  # adds exactly 1 to the bias

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(steps, range(4)))
    assert net.biases[0] == 800


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_waits_for_another_threads_fit_but_a_prediction_does_not(net, change):
    other = threading.Thread(target=change, args=[net])

    def rate(step):
        other.start()
        other.join(0.05)
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(net.predict, X[:1], engine="array").result(10) == 0
        return 0.0

    net.fit(X, X, solver=anymlp.SGD(rate), epochs=1, engine="array")
    other.join()
    assert net.biases[0] == 5


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_callback_may_change_the_network_but_a_signal_handler_may_not(net, change):
    def rate(step):
        signal.raise_signal(signal.SIGTERM)
        return 0.0

    earlier = signal.signal(signal.SIGTERM, lambda *_: change(net))
    try:
        with pytest.raises(RuntimeError, match="in the middle of another call"):
            net.fit(X, X, solver=anymlp.SGD(rate), epochs=1, engine="array")
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert net.biases[0] == 0
    net.fit(X, X, epochs=1, callback=lambda history: change(net), engine="array")
    assert net.biases[0] == 5


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_wait_for_a_fit_in_its_parent():
    printed = run_python("""
        import os, signal, threading, anymlp
        net, is_fitting, may_end = anymlp.MLP([1, 1]), threading.Event(), threading.Event()
        options = {"epochs": 1, "engine": "array", "callback": lambda _: is_fitting.set() or may_end.wait()}
        threading.Thread(target=net.fit, args=([0, 1], [0, 1]), kwargs=options).start()
        is_fitting.wait()
        if not os.fork():
            signal.alarm(20)
            net.set_parameters({"biases.0": [[7]]})
            os._exit(int(net.parameters["biases.0"].item()))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        may_end.set()
    """)
    assert printed == "7"
