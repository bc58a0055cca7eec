"""Objects of third-party packages. Each function imports its own library."""

from __future__ import annotations

from typing import Any

__all__ = [
    "engine",
    "engine_with_options",
    "fill_engine",
    "fill_then_set",
    "tensor_storage",
    "tls_context",
]


def fill_then_set(obj: Any, state: tuple[Any, dict[str, Any]]) -> None:
    """The library's own state, if any, then the attributes that it leaves out."""
    own, attributes = state
    if own is not None:
        obj.__setstate__(own)
    for name, value in attributes.items():
        setattr(obj, name, value)


def tensor_storage(data: Any, dtype: str) -> Any:
    """torch's storage on the writable bytes `data`, which are not copied."""
    import torch

    memory = torch.frombuffer(data, dtype=torch.uint8).untyped_storage()
    return torch.TypedStorage(wrap_storage=memory, dtype=vars(torch)[dtype], _internal=True)


def tls_context(protocol: int, settings: dict[str, int], ciphers: str, authorities: bytes) -> Any:
    import ssl

    context = ssl.SSLContext(protocol)
    context.check_hostname = False  # or verify_mode could not be lowered
    for name, value in settings.items():
        if getattr(context, name) != value:
            setattr(context, name, value)
    context.set_ciphers(ciphers)
    if authorities:
        context.load_verify_locations(cadata=authorities)
    return context


def engine(url: Any, options: dict[str, Any]) -> Any:
    import sqlalchemy

    is_async = url.get_dialect().is_async
    return sqlalchemy.create_engine(url, **options, **({"_is_async": True} if is_async else {}))


def engine_with_options(parent: Any, options: dict[str, Any]) -> Any:
    return parent.execution_options(**options)


def fill_engine(new: Any, listeners: list[dict[str, list[Any]]]) -> None:
    """The event listeners of the engine, its pool and its dialect, as SQLAlchemy wrapped them."""
    for target, events in zip((new, new.pool, new.dialect), listeners, strict=True):
        for name, functions in events.items():
            getattr(target.dispatch, name).for_modify(target.dispatch).listeners.extend(functions)
            target._has_events = True
