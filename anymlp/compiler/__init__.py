"""Records straight-line array code, plans it, and generates machine code. It knows no network.

record, namespace -> graph -> plan, stages -> cpu or cuda -> machine
"""
