"""Random generators. Each worker gets its own stream, which follows from the parent's state."""

from __future__ import annotations

import functools
import hashlib
import pickle
import random
import sys
from typing import Any

from safepickle.import_hooks import after_import

# A Mersenne Twister never reads the low 31 bits of its first word again, and seeding sets them.
# Pools are counted there. So two pools differ, unless the script seeds in between, and the
# script's own stream is not disturbed.
_UNREAD_BITS = (1 << 31) - 1
_TORCH_STATE_SIZE, _TORCH_FIRST_WORD = 5056, 24
_MOST_USES = 256
_uses: dict[int, tuple[object, object, int]] = {}  # a generator, its latest pool, and the count


class GlobalSeeds:
    """The states of the global generators of `random`, numpy and torch, as a pool is made."""

    def __init__(self) -> None:
        self._states = {
            name: _seed(take(module))
            for name, take in _TAKERS.items()
            if (module := sys.modules.get(name)) and not _is_being_imported(module)
        }
        self._torch_seed = sys.modules["torch"].initial_seed() if "torch" in self._states else 0

    def adopt(self, worker: int) -> None:
        for name, state in self._states.items():
            after_import(name, functools.partial(self._set, name, _seed((state, worker)), worker))

    def _set(self, name: str, seed: int, worker: int, module: Any) -> None:
        if name != "torch":
            module.seed(seed if name == "random" else _words(seed))
            return
        state = module.default_generator.manual_seed(seed % 2**64).get_state()
        # As in a DataLoader's worker, since scripts seed other libraries from `initial_seed()`.
        initial = ((self._torch_seed + worker) % 2**64).to_bytes(8, sys.byteorder)
        state[:8] = state.new_tensor(list(initial))
        module.default_generator.set_state(state)


def _is_being_imported(module: Any) -> bool:
    return getattr(module.__spec__, "_initializing", False)


def _counted(word: int) -> int:
    return word & ~_UNREAD_BITS | (word + 1) & _UNREAD_BITS


def _take_random(module: Any) -> object:
    version, words, gauss = module.getstate()
    if words[-1]:  # the position
        module.setstate((version, (_counted(words[0]), *words[1:]), gauss))
    return words


def _take_numpy(module: Any) -> object:
    state = module.get_state(legacy=False)
    if state["bit_generator"] == "MT19937" and state["state"]["pos"]:
        state["state"]["key"][0] = _counted(int(state["state"]["key"][0]))
        module.set_state(state)
    return state


def _take_torch(module: Any) -> object:
    state = module.default_generator.get_state()
    if len(state) == _TORCH_STATE_SIZE and sys.byteorder == "little":
        word = state[_TORCH_FIRST_WORD : _TORCH_FIRST_WORD + 4]
        count = _counted(int.from_bytes(bytes(word.tolist()), "little"))
        word[:] = state.new_tensor(list(count.to_bytes(4, "little")))
        module.default_generator.set_state(state)
    return state.tolist()


_TAKERS = {"random": _take_random, "numpy.random": _take_numpy, "torch": _take_torch}


def _seed(state: object) -> int:
    return int.from_bytes(hashlib.sha256(pickle.dumps(state)).digest(), "little")


def _words(seed: int) -> list[int]:
    return [seed >> shift & 0xFFFFFFFF for shift in range(0, 256, 32)]


def ids_among(parts: dict[int, Any]) -> list[int]:
    """The ids of the program's own generators. The global ones are seen to at the start."""
    numpy: Any = sys.modules.get("numpy.random")
    torch: Any = sys.modules.get("torch")
    bases = random.Random, *filter(None, [getattr(numpy, "BitGenerator", None)])
    bases += tuple(filter(None, [getattr(torch, "Generator", None)]))
    kinds = {id(kind): kind for kind in map(type, parts.values())}
    wanted = {at for at, kind in kinds.items() if issubclass(kind, bases)}
    if not wanted:
        return []
    shared = [vars(random)["_inst"], getattr(torch, "default_generator", None)]
    shared += [numpy.mtrand._rand._bit_generator] if numpy else []
    return [
        at
        for at, obj in parts.items()
        if id(type(obj)) in wanted
        and at not in map(id, shared)
        and not isinstance(obj, random.SystemRandom)
    ]


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state().tolist() if _is_torch_generator(generator) else generator.state


def digest_of(generator: Any) -> int:
    return _seed(state_of(generator))


def pools_before(generator: Any, pool: object) -> int:
    """How many other pools have had this generator, if it cannot have been seeded again since."""
    if isinstance(generator, random.Random) or type(generator).__name__ in ("MT19937", "Generator"):
        return 0
    _, latest, count = _uses.pop(id(generator), (generator, pool, 0))
    _uses[id(generator)] = generator, pool, count + (latest is not pool)
    if len(_uses) > _MOST_USES:
        del _uses[next(iter(_uses))]
    return _uses[id(generator)][2]


def branch(generator: Any, *salt: int) -> None:
    """Start another stream, unless all of the salt is 0."""
    if not any(salt):
        return
    seed = _seed((digest_of(generator), salt))
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif _is_torch_generator(generator):
        generator.manual_seed(seed % 2**64)
    else:  # which also gives it another sequence to spawn from
        bases = (cls for cls in type(generator).__mro__ if cls.__module__.startswith("numpy."))
        base: Any = next(bases)
        base.__init__(generator, seed)


def carry_on(generator: Any, earlier: Any) -> None:
    """Put a new copy where an earlier copy of the same generator has got to."""
    if isinstance(generator, random.Random):
        generator.setstate(earlier.getstate())
    elif _is_torch_generator(generator):
        generator.set_state(earlier.get_state())
    else:
        generator.state = earlier.state


def _is_torch_generator(generator: object) -> bool:
    return isinstance(generator, getattr(sys.modules.get("torch"), "Generator", ()))
