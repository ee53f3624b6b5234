"""The one training loop, prediction, and the two engines that run their steps."""
