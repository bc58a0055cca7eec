"""Where a function from `__main__` finds its globals on arrival. docs/pools.md compares the ways.

The first destination, anywhere, is `dumping.destination.Destination`, which the others extend.
"""
