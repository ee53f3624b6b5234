"""The CUDA target: a plan becomes fused kernels and cuBLAS products, replayed as a CUDA graph.

program (calling source and products) -> machine -> device, cublas. Only `device` touches CuPy.
"""
