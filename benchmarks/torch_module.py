"""The forward and backward pass of `anymlp.torch.Module`, beside the same network in plain PyTorch.

Both start from the same weights, and their gradients must agree. They take turns, with PyTorch on one thread
and on all, and each counts with its best round. With --compile, the plain network goes through
`torch.compile`.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from report import hardware, print_table, sized

import anymlp

ROUNDS, ROUND_SECONDS = sized((5, 0.1), (1, 0.0))
ACTIVATIONS = {"relu": torch.nn.ReLU, "tanh": torch.nn.Tanh, "silu": torch.nn.SiLU}


class Case(NamedTuple):
    sizes: tuple[int, ...]
    activation: str
    rows: int
    grid: anymlp.HashGrid | None = None
    is_eikonal: bool = False  # whether the loss is on the inputs' gradient

    def __str__(self) -> str:
        grid = f"grid of 2^{self.grid.table_size.bit_length() - 1}" if self.grid else None
        parts = "-".join(map(str, self.sizes)), self.activation, grid, self.is_eikonal and "eikonal loss"
        return ", ".join(filter(None, parts))


CASES = sized(
    [
        Case((8, 32, 32, 3), "relu", 32),
        Case((4, 64, 64, 2), "relu", 64),
        Case((17, 64, 64, 6), "tanh", 256),
        Case((784, 256, 128, 10), "relu", 128),
        Case((512, 1024, 1024, 10), "relu", 1024),
        Case((2, 64, 64, 3), "relu", 16384, anymlp.HashGrid(table_size=2**16, finest=640)),
        Case((2, 64, 64, 3), "relu", 16384, anymlp.HashGrid()),
        Case((3, 64, 64, 1), "relu", 16384, anymlp.HashGrid()),
        Case((3, 64, 64, 1), "silu", 1024, is_eikonal=True),
        Case((3, 64, 1), "silu", 16384, anymlp.HashGrid(table_size=2**16), is_eikonal=True),
    ],
    [Case((2, 8, 1), "tanh", 16, anymlp.HashGrid(2, 2, 16, 2, 8), is_eikonal=True)],
)


class PlainGrid(torch.nn.Module):
    """anymlp's hash grid on the unit cube. All levels and corners are looked up at once."""

    def __init__(self, grid: anymlp.HashGrid, inputs: int, table: torch.Tensor) -> None:
        super().__init__()
        self.table, self.mask = torch.nn.Parameter(table.detach().clone()), grid.table_size - 1
        cells, strides, starts = map(torch.from_numpy, grid._levels(inputs))
        corners = torch.tensor(list(itertools.product([0, 1], repeat=inputs)))
        self.register_buffer("cells", cells.float()[:, None, None])  # (levels, 1, 1)
        self.register_buffer("strides", strides.T[..., None].int())  # (levels, inputs, 1)
        self.register_buffer("steps", (corners @ strides)[..., None].int())  # (corners, levels, 1)
        self.register_buffer("starts", starts[:-1, None].int())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # The rows come last, so that each operation runs along a long axis.
        position = x.T.contiguous().clamp(0, 1) * self.cells
        cell = torch.minimum(position.detach().floor(), self.cells - 1)
        first = (cell.int() * self.strides).sum(1, dtype=torch.int32)
        indices = ((first + self.steps) & self.mask) + self.starts
        weights = None
        for far in (position - cell).unbind(1):
            pair = torch.stack([1 - far, far])
            weights = pair if weights is None else (weights[:, None] * pair).flatten(0, 1)
        # On a CPU, `gather` has a far quicker backward pass than `embedding` or indexing.
        at = indices.flatten().long().expand(self.table.shape[1], -1)
        values = self.table.T.gather(1, at).unflatten(1, indices.shape)
        return 10 * (values * weights).sum(1).permute(2, 1, 0).flatten(1)


def both_networks(case: Case) -> tuple[torch.nn.Module, torch.nn.Module]:
    grid = case.grid and anymlp.HashGrid(**vars(case.grid) | {"box": [(0, 1)] * case.sizes[0]})
    net = anymlp.MLP(case.sizes, activation=case.activation, encoding=grid, standardize=False, seed=0)
    ours = anymlp.torch.Module(net)
    layers = [PlainGrid(grid, case.sizes[0], ours.grid[0])] if grid else []
    for weight, bias in zip(net.weights, net.biases, strict=True):
        linear = torch.nn.Linear(*weight.shape[::-1])
        linear.load_state_dict({"weight": torch.from_numpy(weight), "bias": torch.from_numpy(bias)})
        layers += [linear, ACTIVATIONS[case.activation]()]
    return ours, torch.nn.Sequential(*layers[:-1])


def make_pass(
    network: torch.nn.Module, case: Case, x: torch.Tensor, grad: torch.Tensor
) -> Callable[[], None]:
    """One forward and backward pass, from gradients of None as `zero_grad` leaves them."""
    parameters = list(network.parameters())

    def run() -> None:
        for parameter in parameters:
            parameter.grad = None
        if case.is_eikonal:
            points = x.detach().requires_grad_()
            y = network(points)
            (slope,) = torch.autograd.grad(y.sum(), points, create_graph=True)
            ((y * grad).mean() + (slope.norm(dim=1) - 1).square().mean()).backward(inputs=parameters)
        else:
            network(x).backward(grad)

    return run


def seconds(run: Callable[[], None], finish: Callable[[], None]) -> float:
    run()  # the other contender's threads are still spinning
    finish()
    started, count = time.perf_counter(), 0
    while not count or time.perf_counter() - started < ROUND_SECONDS:
        run()
        count += 1
    finish()
    return (time.perf_counter() - started) / count


def row(case: Case, gpu: bool, compiles: bool) -> list[object]:
    device, random = "cuda" if gpu else "cpu", torch.Generator().manual_seed(0)
    x = torch.rand(case.rows, case.sizes[0], generator=random).to(device)
    grad = torch.randn(case.rows, case.sizes[-1], generator=random).to(device)
    ours, plain = (network.to(device) for network in both_networks(case))
    if compiles:
        torch.compiler.reset()
        plain.compile()
    passes = [make_pass(network, case, x, grad) for network in (ours, plain)]
    for run in passes:
        run()
    found = ours.grid[0].grad if case.grid else ours.weights[0].grad.T
    expected = next(plain.parameters()).grad
    assert (found - expected).norm() < 0.02 * expected.norm(), f"the gradients differ for {case}"
    finish = torch.cuda.synchronize if gpu else lambda: None
    cores, rounds = torch.get_num_threads(), []
    for threads in (1, cores):
        torch.set_num_threads(threads)
        rounds += [[seconds(run, finish) for run in passes] for _ in range(ROUNDS)]
    first, second = map(min, zip(*rounds, strict=True))
    return [case, case.rows, first * 1e6, second * 1e6, second / first]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument(
        "--compile", action="store_true", help="leaves out the eikonal losses, which it refuses"
    )
    parser.add_argument("cases", nargs="*", type=int, help="the table's rows, from 0; by default all")
    arguments = parser.parse_args()
    cases = [CASES[number] for number in arguments.cases] or CASES
    print_table(
        f"Microseconds for a forward and backward pass, on {hardware(arguments.gpu)}",
        ["Network", "Rows", "anymlp", "PyTorch, compiled" if arguments.compile else "PyTorch", "Ratio"],
        (
            row(case, arguments.gpu, arguments.compile)
            for case in cases
            if not (arguments.compile and case.is_eikonal)
        ),
    )
