"""Functions to approximate, and `approximate` on a small budget beside a Gaussian process and a plane.

precision.py takes `GROUPS`, each of which shares a tolerance and a time to meet it in.
"""

import argparse
import time
import warnings
from typing import NamedTuple

import numpy as np
from report import hardware, print_table, sized

import anymlp


class Group(NamedTuple):
    tolerance: float
    seconds: float | None  # the target, on two cores
    functions: dict[str, tuple]  # each with its box
    is_absolute: bool = False  # or else the tolerance is a share of the function's range


def wave(x, z):
    return np.sin(x) / np.exp(z)


def franke(x, y):
    x, y = 9 * x, 9 * y
    return (
        0.75 * np.exp(-((x - 2) ** 2 + (y - 2) ** 2) / 4)
        + 0.75 * np.exp(-((x + 1) ** 2) / 49 - (y + 1) / 10)
        + 0.5 * np.exp(-((x - 7) ** 2 + (y - 3) ** 2) / 4)
        - 0.2 * np.exp(-((x - 4) ** 2) - (y - 7) ** 2)
    )


def branin(x, y):
    return (y - 5.1 * x**2 / (4 * np.pi**2) + 5 * x / np.pi - 6) ** 2 + (10 - 1.25 / np.pi) * np.cos(x) + 10


def ishigami(a, b, c):
    return np.sin(a) + 7 * np.sin(b) ** 2 + 0.1 * c**4 * np.sin(a)


def beam(load, length, modulus, inertia):
    return load * length**3 / (3 * modulus * inertia)


def peaks(x, y):
    return (
        3 * (1 - x) ** 2 * np.exp(-(x**2) - (y + 1) ** 2)
        - 10 * (x / 5 - x**3 - y**5) * np.exp(-(x**2) - y**2)
        - np.exp(-((x + 1) ** 2) - y**2) / 3
    )


def circuit(b1, b2, feedback, c1, c2, gain):
    """The midpoint voltage of a push-pull amplifier without a transformer."""
    base, loop = 12 * b2 / (b1 + b2), gain * (c2 + 9)
    return ((base + 0.74) * loop + 11.35 * feedback + 0.74 * feedback * loop / c1) / (loop + feedback)


def borehole(well, radius, upper_flow, upper_head, lower_flow, lower_head, length, conductivity):
    """The flow of water through a borehole between two aquifers."""
    log = np.log(radius / well)
    drag = 1 + 2 * length * upper_flow / (log * well**2 * conductivity) + upper_flow / lower_flow
    return 2 * np.pi * upper_flow * (upper_head - lower_head) / (log * drag)


def wing_weight(area, fuel, aspect, sweep, pressure, taper, thickness, load, gross, paint):
    cos = np.cos(np.radians(sweep))
    shape = (aspect / cos**2) ** 0.6 * taper**0.04 * (100 * thickness / cos) ** -0.3
    return (
        0.036 * area**0.758 * fuel**0.0035 * pressure**0.006 * shape * (load * gross) ** 0.49 + area * paint
    )


def piston(mass, area, volume, spring, pressure, ambient, gas):
    """The time of a piston's cycle."""
    force, energy = pressure * area + 19.62 * mass - spring * volume / area, pressure * volume * ambient / gas
    swept = area / (2 * spring) * (np.sqrt(force**2 + 4 * spring * energy) - force)
    return 2 * np.pi * np.sqrt(mass / (spring + area**2 * energy / swept**2))


def robot_arm(*inputs):
    """The reach of an arm, from the angles and then the lengths of its four parts."""
    return abs((np.exp(1j * np.cumsum(inputs[:4], axis=0)) * inputs[4:]).sum(axis=0))


WAVE_BOX = [(-2, 2), (-3, 3)]
ONE_INPUT = {
    "Runge's 1 / (1 + 25 x²)": (lambda x: 1 / (1 + 25 * x**2), [(-1, 1)]),
    "sinc(10 x)": (lambda x: np.sinc(10 * x), [(-1, 1)]),
    "A narrow peak on a wave": (lambda x: np.sin(3 * x) + np.exp(-(((x - 0.7) / 0.01) ** 2)), [(-2, 2)]),
    "Planck's law, in metres": (lambda w: 1.19e-16 / w**5 / np.expm1(2.49e-6 / w), [(1e-7, 3e-6)]),
    "A resonance": (lambda w: 1 / np.hypot(1 - w**2, 0.02 * w), [(0, 3)]),
    "sin(1 / x)": (lambda x: np.sin(1 / x), [(0.02, 1)]),
}
TWO_INPUTS = {
    "Peaks": (peaks, [(-3, 3)] * 2),
    "Franke's": (franke, [(0, 1)] * 2),
    "Branin's": (branin, [(-5, 10), (0, 15)]),
    "A heat kernel": (lambda x, t: np.exp(-(x**2) / (4 * t)) / np.sqrt(t), [(-2, 2), (0.1, 1)]),
}
THREE_INPUTS = {
    "exp(a b / 2) cos(a + c)": (lambda a, b, c: np.exp(a * b / 2) * np.cos(a + c), [(-1, 1)] * 3),
    "Ishigami": (ishigami, [(-np.pi, np.pi)] * 3),
    "A damped swing": (lambda t, w, d: np.exp(-d * t) * np.cos(w * t), [(0, 5), (1, 3), (0.1, 1)]),
    "A point charge": (lambda x, y, z: (x**2 + y**2 + z**2) ** -0.5, [(0.5, 2), (-1, 1), (-1, 1)]),
}
MORE_INPUTS = {
    "Beam deflection": (beam, [(1e3, 5e3), (1, 3), (7e10, 2e11), (1e-6, 4e-6)]),
    "A circuit": (circuit, [(50, 150), (25, 70), (0.5, 3), (1.2, 2.5), (0.25, 1.2), (50, 300)]),
}
GROUPS = {
    "rough": Group(1e-3, None, {"sin(x) / exp(z)": (wave, WAVE_BOX)}, is_absolute=True),
    "wave": Group(1e-10, 5, {"sin(x) / exp(z)": (wave, WAVE_BOX)}, is_absolute=True),
    "one": Group(1e-12, 1, ONE_INPUT),
    "two": Group(1e-9, 15, TWO_INPUTS),
    "three": Group(1e-7, 30, THREE_INPUTS),
    "more": Group(1e-4, None, MORE_INPUTS),
    "cone": Group(1e-2, None, {"A cone": (np.hypot, [(-1, 2), (-1, 1)])}),
}
BOREHOLE_BOX = [(0.05, 0.15), (100, 5e4), (63070, 115600), (990, 1110), (63.1, 116), (700, 820)]
BOREHOLE_BOX += [(1120, 1680), (9855, 12045)]
WING_BOX = [(150, 200), (220, 300), (6, 10), (-10, 10), (16, 45), (0.5, 1), (0.08, 0.18), (2.5, 6)]
WING_BOX += [(1700, 2500), (0.025, 0.08)]
PISTON_BOX = [(30, 60), (0.005, 0.02), (0.002, 0.01), (1e3, 5e3), (9e4, 1.1e5), (290, 296), (340, 360)]
SIMULATORS = {
    "OTL circuit": MORE_INPUTS["A circuit"],
    "Borehole": (borehole, BOREHOLE_BOX),
    "Wing weight": (wing_weight, WING_BOX),
    "Piston": (piston, PISTON_BOX),
    "Robot arm": (robot_arm, [(0, 2 * np.pi)] * 4 + [(0, 1)] * 4),
    "Beam deflection": MORE_INPUTS["Beam deflection"],
    "A damped swing": THREE_INPUTS["A damped swing"],
    "Franke's": TWO_INPUTS["Franke's"],
    "Branin's": TWO_INPUTS["Branin's"],
}


def gaussian_process(points: np.ndarray, y: np.ndarray, seed: int):
    """A length for each input and a noise, by the best likelihood from a sound start and two random ones."""
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    smooth = kernels.RBF(np.full(points.shape[1], points.shape[1] ** 0.5 / 2), (0.03, 1e3))
    kernel = kernels.ConstantKernel(1, (1e-2, 1e7)) * smooth + kernels.WhiteKernel(1e-3, (1e-12, 1))
    model = GaussianProcessRegressor(kernel, normalize_y=True, n_restarts_optimizer=2, random_state=seed)
    with warnings.catch_warnings(action="ignore"):  # an input without effect reaches the bound on its length
        return model.fit(points, y)


def on_a_budget(f, box: list, count: int, seed: int) -> list[float]:
    """The errors of `approximate`, a Gaussian process and a plane, and the seconds of the first two."""
    from scipy.stats import qmc

    low, high = np.transpose(box)
    fresh = np.random.default_rng(1).random((sized(5000, 50), len(box)))
    result = anymlp.approximate(f, box, max_evaluations=count, seed=seed)
    points, started = qmc.LatinHypercube(len(box), seed=seed).random(count), time.perf_counter()
    process = gaussian_process(points, f(*(low + points * (high - low)).T), seed)
    seconds, (x, y), X = time.perf_counter() - started, result.samples, low + fresh * (high - low)
    plane = np.linalg.lstsq(np.c_[(x - low) / (high - low), np.ones(len(x))], y[:, 0])[0]
    found = result.network.predict(X)[:, 0], process.predict(fresh), fresh @ plane[:-1] + plane[-1]
    return [
        *(np.sqrt(np.mean((each - f(*X.T)) ** 2)) / f(*X.T).std() for each in found),
        result.seconds,
        seconds,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples-per-input", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=sized(5, 1))
    options = parser.parse_args()

    def row(name: str) -> list[object]:
        f, box = SIMULATORS[name]
        count = max(32, options.samples_per_input * len(box))
        runs = np.array([on_a_budget(f, box, count, seed) for seed in range(options.seeds)])
        own, process, plane, *seconds = np.median(runs, axis=0)
        return [name, count, own, process, plane, own / process, max(runs[:, 0] / runs[:, 2]), *seconds]

    print(hardware())
    header = ["Function", "Samples", "anymlp", "Gaussian process", "Plane", "anymlp / process"]
    print_table(
        "RMS errors as shares of the deviation, and seconds: the median over the seeds",
        [*header, "Largest anymlp / plane", "Seconds", "Seconds of the process"],
        map(row, sized(list(SIMULATORS), ["Branin's"])),
    )


if __name__ == "__main__":
    main()
