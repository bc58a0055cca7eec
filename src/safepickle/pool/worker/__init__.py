"""What runs in a worker, and what it takes from its parent."""
