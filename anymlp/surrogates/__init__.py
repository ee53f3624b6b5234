"""What `approximate` and `solve` share: the box, the record of a network, and two ways to place units."""
