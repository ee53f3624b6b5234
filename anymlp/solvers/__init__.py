"""Ways to go from a gradient to new parameters, one to a file, and schedules for their rates."""
