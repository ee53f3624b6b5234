"""From data as users hold it to checked, scaled arrays on a network's backend."""
