"""Where users' activations, losses, layers and solvers enter the library.

Each is wrapped here, once, in a guard that has the interface of a built-in one. A guard hands the user's code
copies, which that may change in place, and checks what comes back. No other part tells the two kinds apart.
"""
