"""Learns the signed distance to a torus, through `anymlp.torch.Module` and then in plain PyTorch.

The network never sees a distance. The loss asks for 0 and the right normal on the surface, and for a gradient
of length 1 everywhere: the eikonal equation.
"""

import time

import torch

import anymlp

RADIUS, THICKNESS, ROWS = 0.6, 0.25, 256


def from_ring(points: torch.Tensor) -> torch.Tensor:
    """The vector to each point from the nearest one on the torus's central circle."""
    return points - RADIUS * torch.nn.functional.normalize(points * torch.tensor([1, 1, 0]))


def train(field: torch.nn.Module, steps: int) -> None:
    random = torch.Generator().manual_seed(0)
    anywhere = 2 * torch.rand(steps, ROWS, 3, generator=random) - 1
    offsets = from_ring(anywhere.flatten(0, 1)).view_as(anywhere)
    normals = torch.nn.functional.normalize(offsets, dim=-1)
    surface = anywhere - offsets + THICKNESS * normals

    optimizer = torch.optim.Adam(field.parameters(), 1e-2, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for points, normal in zip(torch.cat([surface, anywhere], 1), normals, strict=True):
        distance = field(points.requires_grad_())
        (slope,) = torch.autograd.grad(distance.sum(), points, create_graph=True)
        on_surface = distance[:ROWS].abs().mean() + (slope[:ROWS] - normal).square().mean()
        eikonal = (slope.norm(dim=1) - 1).square().mean()
        optimizer.zero_grad()
        (on_surface + 0.3 * eikonal).backward()
        optimizer.step()
        schedule.step()


def error(field: torch.nn.Module) -> float:
    points = 2 * torch.rand(10_000, 3, generator=torch.Generator().manual_seed(1)) - 1
    return (field(points)[:, 0] - (from_ring(points).norm(dim=1) - THICKNESS)).abs().mean().item()


def make_network() -> anymlp.MLP:
    return anymlp.MLP([3, 32, 32, 32, 1], activation="silu", standardize=False, seed=0)


def in_plain_pytorch(net: anymlp.MLP) -> torch.nn.Module:
    layers = []
    for weight, bias in zip(net.weights, net.biases, strict=True):
        layers += [torch.nn.Linear(*weight.T.shape), torch.nn.SiLU()]
        layers[-2].load_state_dict({"weight": torch.from_numpy(weight), "bias": torch.from_numpy(bias)})
    return torch.nn.Sequential(*layers[:-1])


if __name__ == "__main__":
    torch.set_num_threads(1)  # PyTorch is quickest so on batches this small
    net = make_network()
    for name, field in {"anymlp": anymlp.torch.Module(net), "PyTorch": in_plain_pytorch(net)}.items():
        train(field, 1)  # the first step compiles
        started = time.perf_counter()
        train(field, 3000)
        seconds = time.perf_counter() - started
        print(f"{name}: the distance has a mean error of {error(field):.4f}, after {seconds:.2f} s")
