"""A transformers tokenizer, without what each call leaves behind."""

from __future__ import annotations

import os
from typing import Any

from safepickle.errors import UnpicklableError, type_name
from safepickle.hashing.nodes import Node, attributes, contents, record
from safepickle.hashing.objects import describe_reduced
from safepickle.hashing.reader import Reader

_LEFT_BY_CALLS = ("deprecation_warnings", "_in_target_context_manager", "cache")


def describe_tokenizer(tokenizer: Any, graph: Reader) -> Node:
    backend = vars(tokenizer).get("_tokenizer")
    if not hasattr(backend, "to_str"):
        return describe_reduced(tokenizer, graph, without=_LEFT_BY_CALLS)
    variables = _without_paths(vars(tokenizer), tokenizer)
    variables["init_kwargs"] = _without_paths(tokenizer.init_kwargs, tokenizer)
    variables["_tokenizer"] = _backend(backend)
    parts = {".__class__": type(tokenizer), **attributes(variables, _LEFT_BY_CALLS)}
    return record(type_name(type(tokenizer)), parts, has_identity=True)


def _without_paths(settings: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    """The backend has what the files held. A vocabulary comes from it in a random order."""
    files = {*tokenizer.vocab_files_names, "vocab_file", "tokenizer_file"}
    kept = {name: value for name, value in settings.items() if name not in files}
    if os.path.isdir(kept.get("name_or_path") or ""):
        kept["name_or_path"] = os.path.basename(os.path.abspath(kept["name_or_path"]))
    for name in ("vocab", "_vocab"):
        if type(kept.get(name)) is dict:
            tokens = sorted(kept[name])
            kept[name] = Node("vocabulary", [*tokens, *map(kept[name].get, tokens)])
    return kept


def _backend(backend: Any) -> Node:
    """Each call sets the backend's truncation and padding from its own arguments."""
    text = backend.to_str()
    start, end = text.find('"truncation":'), text.find(',"added_tokens":')
    if not 0 <= start < end:
        raise UnpicklableError(
            "this release of tokenizers has a new format; register a fingerprint"
        )
    return contents([(text[:start] + text[end:]).encode()])
