"""Fits a photograph, from each pixel's place to its colour, with ReLU, Fourier features and a SIREN."""

import numpy as np
from sklearn.datasets import load_sample_image  # it needs Pillow, which matplotlib brings along

import anymlp

square = load_sample_image("china.jpg")[20:404, 128:512]
colours = square.reshape(96, 4, 96, 4, 3).mean(axis=(1, 3)).reshape(-1, 3) / 255  # 96 x 96 pixels
places = np.indices((96, 96)).reshape(2, -1).T

sizes = [2, 128, 128, 128, 3]
networks = {
    "ReLU": (anymlp.MLP(sizes, seed=0), anymlp.Adam()),
    "Fourier": (anymlp.MLP(sizes, encoding=anymlp.Fourier(), seed=0), anymlp.Adam()),
    "SIREN": (anymlp.MLP(sizes, activation=anymlp.sine(frequency=30), seed=0), anymlp.Adam(1e-4)),
}
for name, (net, solver) in networks.items():
    net.fit(places, colours, solver=solver)
    print(f"{name}: {-10 * np.log10(np.mean((net.predict(places) - colours) ** 2)):.1f} dB")
