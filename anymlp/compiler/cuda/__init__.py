"""The CUDA target: a plan becomes fused kernels, with cuBLAS between them where layers are wide.

Planning:  nests -> grouping -> tasks, as one of the `schedules` asks
Writing:   source, from loops and products (with operands, tilings, expressions and tiles.cuh)
Running:   program and memory -> machine -> device and cublas. Only `device` imports CuPy.
"""
