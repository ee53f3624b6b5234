"""The CPU target: compiles a plan to LLVM vector code, and runs it on one thread or several.

Rewriting:   bfloat16 and rewrites replace some matmuls
Scheduling:  stages orders the kernels, and scratch places their temporaries
Generating:  codegen calls loops, matmul and sparse for the kernels, and entries for the entry points
Running:     jit compiles under the lock, and executable runs the code on the threads of pool
"""
