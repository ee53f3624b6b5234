"""The CPU target: a plan becomes LLVM vector code, run by as many threads as the user allows.

driver (calling loops, products, gathers) -> jit -> machine
"""
