"""The error of `solve` on differential equations, beside its own estimate, and PyTorch's in the same time.

Usage: python benchmarks/equations.py [--without-torch | --torch-for SECONDS] [PROBLEM ...]
"""

import argparse
import time

import numpy as np
from equation_problems import PROBLEMS, Problem
from report import hardware, is_installed, print_table, sized

import anymlp

_LEAST_TORCH_SECONDS = sized(10, 0)  # it gets this long even where `solve` has stopped sooner
_ADAM_SHARE = 0.25  # of its time
_POINTS = sized((1, 200, 2500), (1, 5, 20))  # on a box with no, some and only free inputs


class TorchUnknown:
    """The `u` of a residual, by PyTorch's autograd."""

    def __init__(self, values, known=None):
        self._values, self._known = values, known or {}

    def __getitem__(self, output):
        return self._known.setdefault(output, TorchUnknown(self._values[:, output : output + 1]))

    @property
    def value(self):
        return self._values[:, 0]

    def d(self, *inputs):
        import torch

        key = tuple(map(id, inputs))
        if key not in self._known:
            lower = self.d(*inputs[:-1]) if inputs[1:] else self.value
            self._known[key] = torch.autograd.grad(lower.sum(), inputs[-1], create_graph=True)[0]
        return self._known[key]


def torch_error(problem: Problem, seconds: float) -> float:
    """Train the usual network, 4 x 32 tanh in float64, with Adam and then L-BFGS.

    It is given what a careful user would supply: scaled inputs, the true scale of the outputs, and for each
    equation a weight that takes away its units.
    """
    import torch
    from scipy.stats import qmc

    torch.manual_seed(0)
    low, high = np.transpose(problem.equations[0][1])
    sample = np.random.default_rng(0).uniform(low, high, (1000, len(low)))
    exact = torch.tensor(np.reshape(problem.exact(*sample.T), (problem.outputs, -1)).T)
    middle, half, mean, deviation = (
        torch.tensor((low + high) / 2),
        torch.tensor((high - low) / 2),
        exact.mean(0),
        exact.std(0),
    )
    hidden = [each for n in (len(low), 32, 32, 32) for each in (torch.nn.Linear(n, 32), torch.nn.Tanh())]
    net = torch.nn.Sequential(*hidden, torch.nn.Linear(32, problem.outputs)).double()
    for layer in net[::2]:
        torch.nn.init.xavier_normal_(layer.weight)

    def predict(x):
        return net((x - middle) / half) * deviation + mean

    def columns(box):
        ends = np.array([np.broadcast_to(entry, 2) for entry in box], float).T
        free = ends[0] < ends[1]
        count = _POINTS[int(free.any()) + int(free.all())] // (5 if len(box) == 1 and free.all() else 1)
        x = ends[0] + qmc.Halton(len(box), seed=0).random(count) * (ends[1] - ends[0])
        return [torch.tensor(column, requires_grad=True) for column in x.T]

    terms = [(residual, columns(box)) for residual, box in problem.equations]
    optimizers = [
        torch.optim.Adam(net.parameters(), 1e-3),
        torch.optim.LBFGS(
            net.parameters(), tolerance_grad=0, tolerance_change=0, line_search_fn="strong_wolfe"
        ),
    ]

    def loss():
        net.zero_grad()
        residuals = [f(torch, TorchUnknown(predict(torch.stack(x, 1))), *x) for f, x in terms]
        total = sum((r / unit).square().mean() for r, unit in zip(residuals, problem.units, strict=True))
        total.backward()
        return total

    started = time.monotonic()
    while (share := (time.monotonic() - started) / seconds) < 1:
        optimizers[share > _ADAM_SHARE].step(loss)
    return problem.errors(lambda x: predict(torch.tensor(x)).detach().numpy())[0]


def row(name: str, with_torch: bool) -> list[object]:
    problem = PROBLEMS[name]()
    result = anymlp.solve(
        [anymlp.Equation(*each) for each in problem.equations],
        outputs=problem.outputs,
        periodic=problem.periodic,
        time_limit=sized(problem.seconds, 0.02),
        progress=False,
    )
    error, largest = problem.errors(result.network.predict)
    output = np.argmax(largest / result.error)  # the one whose estimate is the most optimistic
    ours = [error, largest[output], result.error[output], result.seconds, result.stop_reason]
    seconds = max(result.seconds, _LEAST_TORCH_SECONDS)
    peer = torch_error(problem, seconds) if with_torch and problem.units else None
    return [name, *ours, "-".join(map(str, result.network.sizes)), peer, peer and seconds]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", help=f"some of {', '.join(PROBLEMS)}; by default all")
    halves = parser.add_mutually_exclusive_group()
    halves.add_argument("--without-torch", action="store_true")
    halves.add_argument("--torch-for", type=float, metavar="SECONDS", help="run only PyTorch, for so long")
    options = parser.parse_args()
    names, title = options.problems or PROBLEMS, f"Relative L2 error ({hardware()})"
    if options.torch_for:
        problems = ((name, PROBLEMS[name]()) for name in names)
        rows = ([name, torch_error(each, options.torch_for)] for name, each in problems if each.units)
        print_table(title, ["Problem", "PyTorch"], rows)
    else:
        ours = ["Error", "Largest error", "Its estimate", "Seconds", "Stop", "Network"]
        header = ["Problem", *ours, "PyTorch", "Its seconds"]
        with_torch = not options.without_torch and is_installed("PyTorch")
        print_table(title, header, (row(name, with_torch) for name in names))
