"""A pytree of parameters in a saved file, each array with its mask and bounds."""

from __future__ import annotations

import collections
import dataclasses
import functools
import keyword
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import jax
import numpy as np

from robustune.output.documents import Damaged, Field, plain
from robustune.policies.policy import Rule

_FREE = {"fixed": False, "low": "-inf", "high": "inf"}
_MAPPINGS = {"dict": dict, "ordered dict": collections.OrderedDict}


class Misfit(Exception):
    """The file is sound, but it needs another `law`."""


@dataclasses.dataclass(frozen=True)
class Entry:
    """A leaf, as it is read."""

    values: np.ndarray
    rule: Rule


def described(tree: Any, rules: Iterator[Rule]) -> Any:
    """`rules` has one for each leaf, in JAX's order."""
    if tree is None:
        return None
    if isinstance(tree, np.ndarray | np.generic):
        rule = {key: plain(value) for key, value in vars(next(rules)).items()}
        tuning = {key: value for key, value in rule.items() if value != _FREE[key]}
        return {"type": "array", "shape": list(tree.shape), "values": plain(tree), **tuning}
    keys, children, _ = _opened(tree)
    items = [described(child, rules) for child in children]
    if type(tree) is list:
        return items
    if type(tree) is tuple:
        return {"type": "tuple", "items": items}
    if type(tree) is dict and all(isinstance(key, str) for key in tree):
        return dict(zip(keys, items, strict=True))
    return {"type": _sort(tree, keys), "name": type(tree).__name__, "keys": keys, "items": items}


def read(field: Field, example: Any = None) -> Any:
    """The tree, with an `Entry` for each leaf. Where `example` has a class of its own, so has this."""
    if field.value is None:
        return None
    sort, keys, items = _node(field)
    if sort == "array":
        return _entry(field)
    if example is not None:
        own, children, structure = _opened(example)
        saved = dict(zip(keys, items, strict=True))
        if set(own) != set(keys):
            raise Misfit(f"{field.place} has {keys}, but the given policy's params have {own}")
        return structure.unflatten(read(saved[k], x) for k, x in zip(own, children, strict=True))
    if sort == "custom":
        name = field["name"].text()
        raise Misfit(
            f"{field.place} is a {name}, and a file holds no classes. Give an example of one, "
            f"with any values: law=policies.Function(law, {name}(...))"
        )
    children = [read(item) for item in items]
    if sort in _MAPPINGS:
        return _MAPPINGS[sort](zip(keys, children, strict=True))
    if sort == "record":
        return _record(field["name"].text(), tuple(keys))(*children)
    return children if sort == "list" else tuple(children)


def _opened(node: Any) -> tuple[list[Any], list[Any], Any]:
    """The keys, children and structure of one level."""
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    if jax.tree_util.treedef_is_leaf(structure) and pairs:
        return [], [], structure
    names = ("key", "name", "idx")
    keys = [next((getattr(at, a) for a in names if hasattr(at, a)), at) for (at,), _ in pairs]
    return list(map(_plain_key, keys)), [child for _, child in pairs], structure


def _plain_key(key: Any) -> str | int:
    if isinstance(key, str):
        return str.__str__(key)  # of an enumeration, its value
    return int(key) if isinstance(key, Integral) else repr(key)


def _sort(node: Any, keys: list[Any]) -> str:
    """A record has named fields and nothing else, so a named tuple can stand in for it."""
    for sort, mapping in _MAPPINGS.items():
        if type(node) is mapping and all(isinstance(key, str | Integral) for key in node):
            return sort
    fields = list(getattr(node, "_fields", ())) if isinstance(node, tuple) else None
    if dataclasses.is_dataclass(node):
        fields = [field.name for field in dataclasses.fields(node)]
    others = {name for name in dir(node) if _is_name(name)} - {*keys, "count", "index"}
    bare = fields == keys and not others and not callable(node)
    return "record" if bare and all(map(_is_name, keys)) else "custom"


def _is_name(key: Any) -> bool:
    return (
        isinstance(key, str)
        and key.isidentifier()
        and not (keyword.iskeyword(key) or key[0] == "_")
    )


@functools.cache
def _record(name: str, fields: tuple[str, ...]) -> Any:
    """One class for equal fields, so that the policies of a schedule have one structure."""
    return collections.namedtuple(name if _is_name(name) else "Record", fields)


def _node(field: Field) -> tuple[str, list[Any], list[Field]]:
    """What sort of node it is, its keys, and its children."""
    if isinstance(field.value, list):
        return "list", list(range(len(field.value))), field.items()
    sort = field.typed(dict).get("type")
    if not isinstance(sort, str):  # a child named "type" is never a string
        return "dict", list(field.value), [field[key] for key in field.value]
    if sort == "array":
        return sort, [], []
    if sort == "tuple":
        field.only("type", "items")
        return sort, list(range(len(field["items"].items()))), field["items"].items()
    if sort not in (*_MAPPINGS, "record", "custom"):
        raise field["type"].wrong("array, tuple, dict, ordered dict, record or custom")
    field.only("type", "name", "keys", "items")
    keys = field["keys"].typed(list)
    if not set(map(type, keys)) <= {str, int} or len(set(keys)) < len(keys):
        raise field["keys"].wrong("strings or whole numbers, all different")
    if sort == "record" and not all(map(_is_name, keys)):
        raise field["keys"].wrong("names of fields")
    return sort, keys, field["items"].items(len(keys))


def _entry(field: Field) -> Entry:
    field.only("type", "shape", "values", *_FREE)
    shape, values = field["shape"].counts(), field["values"].numbers()
    if values.shape != shape and (values.size or 0 not in shape):
        raise Damaged(f"{field.place} has values of shape {values.shape}, but its shape is {shape}")
    values = values.reshape(shape)
    values.setflags(write=False)
    filled = Field(_FREE | field.value, field.place)
    parts = [filled["fixed"].flags(), filled["low"].bounds(), filled["high"].bounds()]
    if not values.size:
        parts = [part if part.size else part.reshape(shape) for part in parts]
    try:  # a lone number may yet be spread over the inputs, and then its mask has one for each
        whole = np.broadcast_shapes(shape, *(part.shape for part in parts))
    except ValueError:
        whole = None
    if whole is None or (shape and whole != shape):
        raise Damaged(f"{field.place} has a mask or bound that does not fit its shape, {shape}")
    if np.any(parts[1] > parts[2]):
        raise Damaged(f"{field.place} has a low bound above its high one")
    return Entry(values, Rule(*parts))
