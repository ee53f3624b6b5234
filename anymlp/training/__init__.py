"""Everything that changes a network's parameters. Start reading at `fit.py`, which has the training loop."""
