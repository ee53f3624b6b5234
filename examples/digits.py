"""Reads scikit-learn's 8 x 8 handwritten digits."""

import time

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import anymlp

X, X_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)

started = time.perf_counter()
net = anymlp.MLP([64, 128, 10], output="softmax", seed=0)
history = net.fit(X, y, dropout=0.2)
seconds = time.perf_counter() - started

accuracy = (net.predict(X_test).argmax(axis=1) == y_test).mean()
print(f"test accuracy {accuracy:.3f} after {len(history.loss)} epochs in {seconds:.2f} s, with compiling")
