"""Fits a photograph, from each pixel's place to its colour, in four ways. Name a file to draw them in it."""

import sys
import time

import numpy as np
from sklearn.datasets import load_sample_image  # it needs Pillow, which matplotlib brings along

import anymlp

SIDE = 96


def networks() -> dict[str, tuple[anymlp.MLP, anymlp.Adam]]:
    sizes = [2, 128, 128, 128, 3]
    return {
        "ReLU": (anymlp.MLP(sizes, seed=0), anymlp.Adam()),
        "Fourier": (anymlp.MLP(sizes, encoding=anymlp.Fourier(), seed=0), anymlp.Adam()),
        "SIREN": (anymlp.MLP(sizes, activation=anymlp.sine(frequency=30), seed=0), anymlp.Adam(1e-4)),
        "Hash grid": (
            anymlp.MLP([2, 64, 64, 3], encoding=anymlp.HashGrid(finest=SIDE), seed=0),
            anymlp.Adam(),
        ),
    }


def draw(pictures: dict[str, np.ndarray], path: str) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(1, len(pictures), figsize=(2 * len(pictures), 2.3), layout="constrained")
    for each, (title, picture) in zip(axes, pictures.items(), strict=True):
        each.imshow(picture.reshape(SIDE, SIDE, 3).clip(0, 1), interpolation="nearest")
        each.set(title=title, xticks=[], yticks=[])
    figure.savefig(path, dpi=100)


def main(epochs: int = 100) -> dict[str, np.ndarray]:
    square = load_sample_image("china.jpg")[20:404, 128:512]
    colours = square.reshape(SIDE, 4, SIDE, 4, 3).mean(axis=(1, 3)).reshape(-1, 3) / 255
    places, pictures = np.indices((SIDE, SIDE)).reshape(2, -1).T, {}
    for name, (net, solver) in networks().items():
        started = time.perf_counter()
        net.fit(places, colours, solver=solver, epochs=epochs)
        picture = net.predict(places)
        title = f"{name}: {-10 * np.log10(np.mean((picture - colours) ** 2)):.1f} dB"
        print(f"{title}, in {time.perf_counter() - started:.1f} s")
        pictures[title] = picture
    return pictures


if __name__ == "__main__":
    pictures = main()
    if sys.argv[1:]:
        draw(pictures, sys.argv[1])
