"""What runs in the process that made the pool: packing jobs, and supervising the workers."""
