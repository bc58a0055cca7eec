"""Loading under `allow=`: what a payload may name, and what it may do with that."""
