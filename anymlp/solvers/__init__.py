"""Ways to find better parameters, one to a file, and schedules for their rates."""
