"""Every function of ours that a payload names. This package is the file format.

Once released, a name listed in a module's `__all__` keeps its module, signature and meaning.
"""
