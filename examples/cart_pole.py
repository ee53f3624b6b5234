"""Learns to balance a pole on a cart by deep Q-learning, with one step of training for each move.

Usage: cart_pole.py [torch]. With that word, the same program then runs in plain PyTorch, for its time.
"""

import copy
import math
import sys
import time

import numpy as np

import anymlp

MOVES, WARM_UP, BATCH, LONGEST = 10_000, 1000, 64, 500
RATE, MAX_NORM, SHARE, DISCOUNT = 5e-4, 10.0, 0.01, 0.99
ONE_HOT = np.eye(2, dtype=np.float32)


def move(state: np.ndarray, action: int) -> tuple[np.ndarray, bool]:
    """Push the cart left or right for 20 ms (Barto, Sutton and Anderson, 1983). Also say if it has failed."""
    _, speed, angle, spin = state.tolist()
    sin, cos, mass, pole_mass, half_length = math.sin(angle), math.cos(angle), 1.1, 0.1, 0.5
    push = (20 * action - 10 + pole_mass * half_length * spin**2 * sin) / mass
    turning = (9.8 * sin - cos * push) / (half_length * (4 / 3 - pole_mass * cos**2 / mass))
    rates = speed, push - pole_mass * half_length * turning * cos / mass, spin, turning
    state = state + 0.02 * np.array(rates, np.float32)
    return state, abs(state[0]) > 2.4 or abs(state[2]) > math.radians(12)


class Agent:
    """A network that gives each action's value, and a target network that follows it slowly."""

    def __init__(self, seed: int) -> None:
        self.net = anymlp.MLP([4, 64, 64, 2], standardize=False, seed=seed)
        self.target, self.solver = copy.deepcopy(self.net), anymlp.Adam(RATE, max_norm=MAX_NORM)

    def act(self, state: np.ndarray) -> int:
        return int(self.net.predict(state).argmax())

    def learn(
        self, states: np.ndarray, actions: np.ndarray, following: np.ndarray, goes_on: np.ndarray
    ) -> None:
        values = 1 + DISCOUNT * goes_on * self.target.predict(following).max(axis=1)
        taken = ONE_HOT[actions]  # only the output of the action that was taken has a target
        self.net.fit(states, taken * values[:, None], target_weight=taken, solver=self.solver, epochs=1)
        self.target.copy_from(self.net, share=SHARE)


class TorchAgent:
    """The same, from the same first weights."""

    def __init__(self, seed: int) -> None:
        import torch
        from torch.nn import Linear, ReLU

        torch.set_flush_denormal(True)  # as anymlp does
        self.torch, start = torch, Agent(seed).net
        self.net = torch.nn.Sequential(Linear(4, 64), ReLU(), Linear(64, 64), ReLU(), Linear(64, 2))
        for layer, weights, biases in zip(self.net[::2], start.weights, start.biases, strict=True):
            layer.load_state_dict({"weight": torch.tensor(weights), "bias": torch.tensor(biases)})
        self.target = copy.deepcopy(self.net).requires_grad_(False)
        self.own, self.lagging = list(self.net.parameters()), list(self.target.parameters())
        self.optimizer = torch.optim.Adam(self.own, RATE, fused=True)

    def act(self, state: np.ndarray) -> int:
        with self.torch.no_grad():
            return int(self.net(self.torch.from_numpy(state)).argmax())

    def learn(self, *batch: np.ndarray) -> None:
        torch = self.torch
        states, actions, following, goes_on = map(torch.from_numpy, batch)
        values = 1 + DISCOUNT * goes_on * self.target(following).amax(dim=1)
        self.optimizer.zero_grad()
        (
            torch.nn.functional.mse_loss(self.net(states).gather(1, actions[:, None])[:, 0], values) / 2
        ).backward()
        torch.nn.utils.clip_grad_norm_(self.own, MAX_NORM)
        self.optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(self.lagging, self.own, SHARE)


def train(agent: Agent | TorchAgent, seed: int) -> list[int]:
    """Make all moves, and return the length of each episode."""
    random, lengths, length = np.random.default_rng(seed), [], 0
    states, following = np.empty((2, MOVES, 4), np.float32)
    actions, goes_on = np.empty(MOVES, np.int64), np.empty(MOVES, np.float32)
    for now in range(MOVES):
        if not length:
            state = random.uniform(-0.05, 0.05, 4).astype(np.float32)
        explores = random.random() < max(0.02, 1 - now / 5000)
        states[now], actions[now] = state, random.integers(2) if explores else agent.act(state)
        state, has_failed = move(state, actions.item(now))
        following[now], goes_on[now], length = state, not has_failed, length + 1
        if has_failed or length == LONGEST:
            lengths, length = [*lengths, length], 0
        if now >= WARM_UP:
            rows = random.integers(now + 1, size=BATCH)
            agent.learn(states[rows], actions[rows], following[rows], goes_on[rows])
    return lengths


if __name__ == "__main__":
    for name, kind in [("anymlp", Agent), *[("PyTorch", TorchAgent)] * ("torch" in sys.argv[1:])]:
        agent, started = kind(seed=0), time.perf_counter()
        lengths = train(agent, seed=0)
        print(
            f"{name}: the pole stood for {np.mean(lengths[:10]):.0f} moves in the first ten episodes and "
            f"{np.mean(lengths[-10:]):.0f} in the last, after {time.perf_counter() - started:.1f} s"
        )
