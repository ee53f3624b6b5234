"""Records straight-line array code, plans it, and compiles it to native code. It knows no network.

record and namespace -> graph -> plan (of kernels) -> cpu or cuda -> executable
"""
