"""An importable class, so that the standard pickle can run the same work."""

import dataclasses


@dataclasses.dataclass
class Row:
    key: int
    label: str
    weight: float
