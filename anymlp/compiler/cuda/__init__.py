"""The CUDA target: a plan becomes fused kernels, with cuBLAS between them where layers are wide.

Scheduling:  nests -> grouping -> tasks, as one of the `schedules` asks
Generating:  source calls loops and matmul (with operands, tilings, c_expressions and tiles.cuh)
Running:     program and memory -> executable -> device and cublas. Only `device` imports CuPy.
"""
