"""The way of every dump. Most end with the C pickler's first pass; `recovery` takes the others.

object --> C pickler --+---------------------------------------------------> chunks
             |  ^      | it failed, or a key may be hashed too early           ^
             v  |      v                                                       |
          Reductions <--- recovery: survey, C pickler again, flat, walker -----+
             |  ^         (each hook's answer is replayed)                     |
             v  |                                                              v
          DumpContext                                    the error that names the culprits
"""

from __future__ import annotations

import pickle
from typing import TYPE_CHECKING, Any

from safepickle.dumping.fast import BufferCallback, FastPickler, try_dump
from safepickle.dumping.fast import Chunks as Chunks
from safepickle.imports import lazy_module

if TYPE_CHECKING:
    from safepickle.dumping import buffers, recovery, reductions
    from safepickle.dumping.context import DumpContext
else:
    buffers, recovery, reductions = (
        lazy_module(f"dumping.{name}") for name in ("buffers", "recovery", "reductions")
    )

DEFAULT_PROTOCOL = pickle.HIGHEST_PROTOCOL


def dump_chunks(
    obj: object, context: DumpContext, buffer_callback: BufferCallback | None = None
) -> list[Any]:
    """The payload as a list of bytes-like pieces, decided by a context of the caller's own."""
    log, chunks = buffer_log(buffer_callback), Chunks()
    answers = reductions.Reductions(context, obj, chunks)
    answers.borrowed.log = log
    error = try_dump(FastPickler(chunks, context.protocol, answers.reduce, log), obj)
    if error is None and not answers.may_hash_in_a_cycle():
        return chunks
    chunks.clear()
    return recovery.Recovery(obj, answers, log=log).finish(error).chunks


def dump_carefully(obj: object, context: DumpContext) -> recovery.Written:
    """Dump with the walker from the start. Raises the error that names the culprits."""
    return recovery.Recovery(obj, reductions.Reductions(context, obj, [])).walk()


def checked_protocol(protocol: int) -> int:
    if protocol > pickle.HIGHEST_PROTOCOL:
        raise ValueError(f"pickle protocol must be <= {pickle.HIGHEST_PROTOCOL}")
    return pickle.HIGHEST_PROTOCOL if protocol < 0 else int(protocol)


def buffer_log(callback: BufferCallback | None) -> buffers.BufferLog | None:
    return None if callback is None else buffers.BufferLog(callback)
