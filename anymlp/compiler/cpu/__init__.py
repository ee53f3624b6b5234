"""The CPU target: a plan becomes LLVM vector code, run by as many threads as pay and the user allows.

Rewriting:   split_sums, symmetry and grids replace some matmuls
Scheduling:  sections -> stages of chains -> scratch
Generating:  codegen calls loops, matmul, gathers and sparse for the kernels, and entries for the entry points
Running:     jit -> executable, with the threads that sharing chooses and pool provides
"""
