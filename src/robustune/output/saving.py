"""Policies in files: versioned JSON that holds numbers and names, and never code."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from robustune.analysis.posing import PolicyLike, policy_of
from robustune.describing.files import Place, path_of, write_whole
from robustune.output import documents, trees
from robustune.output.documents import Damaged, Field, plain
from robustune.output.kinds import KINDS
from robustune.output.trees import Misfit
from robustune.plants import Plant
from robustune.policies import Function, Policy
from robustune.policies.policy import Ports

FORMAT, VERSION = "robustune policy", 1
_LARGEST_FILE = 2**30

Laws = Callable[..., Any] | Function | Plant | Mapping[str, "Laws"]


def save(policy: PolicyLike, path: Place) -> None:
    """Write the policy, or a result's, exactly. The file is replaced whole or not at all.

    Of a `Function` policy only the parameters are saved, and `load` needs its law.
    """
    policy, file = required_policy(policy), path_of(path, "path")
    text = documents.written({"format": FORMAT, "version": VERSION, "policy": _described(policy)})
    if len(text) >= _LARGEST_FILE:
        raise ValueError(f"The policy takes {len(text) / 2**30:.1f} GiB, and a file's limit is 1.")
    write_whole({file: f"{text}\n"})


def load(path: Place, *, law: Laws | None = None) -> Any:
    """The policy that `save` wrote. Nothing in the file is run.

    `law` is the function of a `Function` policy, or a `Function` whose `params` show which classes
    to use; or an observer's model. For several, it is a dictionary by the names of the parts, nested
    as they are.
    """
    file = path_of(path, "path")
    try:
        saved = _contents(file)
        if law is not None and not _needed(saved):
            raise Misfit("it holds no function or model, so leave law out")
        policy = _policy(saved, law)
    except Damaged as error:
        raise ValueError(f"{file} is damaged: {error}.") from None
    except (RecursionError, OverflowError):
        raise ValueError(f"{file} is damaged: a number or its nesting is too large.") from None
    except Misfit as error:
        raise ValueError(f"{file} cannot be loaded: {error}.") from None
    if policy._ports:
        try:
            policy.connected(policy._ports, "the loop it was tuned for")
        except (ValueError, TypeError) as error:
            fault = "is damaged" if law is None else "does not fit the given law"
            raise ValueError(f"{file} {fault}: {error}") from error
    return policy


def required_policy(given: Any) -> Policy:
    if not isinstance(policy := policy_of(given), Policy):
        raise TypeError(
            f"policy is a {type(given).__name__}, but it must be a policy, or a result that has one. "
            "It comes first."
        )
    return policy


def _described(policy: Policy) -> dict[str, Any]:
    name = next((name for name, kind in KINDS.items() if kind.cls is type(policy)), None)
    if name is None:
        raise TypeError(
            f"A {type(policy).__name__} cannot be saved, since it is not a built-in policy. Write "
            "its law as a policies.Function."
        )
    kind, ports = KINDS[name], policy._ports
    saved = {
        "kind": name,
        "tuned_for": ports and dict(zip(Ports._fields, plain(ports), strict=True)),
        **{option: plain(getattr(policy, option)) for option in kind.options},
    }
    if kind.members is None:
        return saved | {"params": trees.described(policy._params, iter(policy._rules))}
    members = kind.members(policy)
    if isinstance(members, dict):  # as a list, since a tool may sort an object's keys
        return saved | {"members": [{"name": n, **_described(m)} for n, m in members.items()]}
    return saved | {"members": [_described(member) for member in members]}


def _contents(file: Path) -> Field:
    """The saved policy, once the file is known to be ours and of a version that we read."""
    if file.stat().st_size > _LARGEST_FILE:
        raise ValueError(f"{file} is over 1 GiB, which is more than a saved policy may be.")
    content = file.read_bytes()
    try:
        document = documents.parsed(content)
    except ValueError as error:
        cause = "it is not text in UTF-8, UTF-16 or UTF-32"
        if isinstance(error, json.JSONDecodeError):
            cause = f"its JSON fails at line {error.lineno}, column {error.colno} ({error.msg})"
        elif not isinstance(error, UnicodeError):
            cause = "it holds a number with thousands of digits"
        raise ValueError(
            f"{file} is damaged, cut short, or not a saved policy: "
            f"{cause if content.strip() else 'it is empty'}."
        ) from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'{file} is JSON, but not a saved policy: it has no "format": "{FORMAT}".')
    top = Field(document, "")
    if (version := top["version"].count()) > VERSION:
        raise ValueError(
            f"{file} has format version {version}, from a newer robustune; this one reads up to "
            f"version {VERSION}. Upgrade robustune."
        )
    if not version:
        raise top["version"].wrong("1 or more")
    top.only("format", "version", "policy")
    return top["policy"]


def _policy(saved: Field, law: Any) -> Policy:
    name = saved["kind"].text()
    if name not in KINDS:
        raise Misfit(
            f"{saved.place} is of the unknown kind {name!r}. If a newer robustune wrote it, upgrade"
        )
    kind = KINDS[name]
    saved.only("name", "kind", "tuned_for", *kind.options, "members" if kind.members else "params")
    options = {option: read(saved[option]) for option, read in kind.options.items()}
    ports = _ports(saved["tuned_for"])
    if kind.members:
        return _made(saved, kind.make, _members(saved, law), options)._but(_ports=ports)

    example = law._params if isinstance(law, Function) else None
    if kind.needs:
        options["law"] = law.law if isinstance(law, Function) else law
        if not (isinstance(law, Plant) if kind.needs == "plant" else callable(options["law"])):
            raise Misfit(_asking(saved, law))
    entries = trees.read(saved["params"], example)
    try:
        leaves, structure = jax.tree.flatten(entries)
    except (ValueError, TypeError):
        raise Damaged(f"{saved.place}.params mixes numbers and strings as keys") from None
    params = jax.tree.unflatten(structure, [leaf.values for leaf in leaves])
    unbound = [n for n in kind.positive if _may_be_negative(saved["params"][n])]
    usual = params | {n: abs(params[n]) for n in unbound} if unbound else params
    policy = _made(saved, kind.make, usual, options)
    if _shapes(policy._params) != _shapes(params):
        raise Damaged(
            f"{saved.place}.params has {_shapes(params)}, but a {name} has {_shapes(policy._params)}"
        )
    if type(params) is dict:  # in the order that it prints them
        params = {key: params[key] for key in policy._params}
    return policy._but(_params=params, _rules=[leaf.rule for leaf in leaves], _ports=ports)


def _made(saved: Field, make: Callable[..., Policy], contents: Any, options: Any) -> Policy:
    try:
        return make(contents, **options)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise Damaged(f"{saved.place} is not a valid {saved['kind'].value}: {cause}") from None


def _may_be_negative(saved: Field) -> bool:
    entry = trees.read(saved)
    return isinstance(entry, trees.Entry) and bool(np.any(entry.rule.low < 0))


def _shapes(params: Any) -> dict[str, tuple[int, ...]]:
    return {jax.tree_util.keystr(at): x.shape for at, x in jax.tree.leaves_with_path(params)}


def _ports(saved: Field) -> Ports | None:
    if saved.value is None:
        return None
    saved.only(*Ports._fields)
    dt, ny, nu = saved["dt"].numbers(), saved["ny"].count(), saved["nu"].count()
    if dt.ndim or dt < 0 or not (0 < ny <= 10**6 and 0 < nu <= 10**6):
        raise saved.wrong("a dt of at least 0, with ny and nu from 1 to a million")
    return Ports(dt.item(), ny, nu)


def _named(saved: Field) -> dict[str, Field] | None:
    """The members by name, if they have names."""
    members = saved["members"].items()
    if not any("name" in member.typed(dict) for member in members):
        return None
    named = {member["name"].text(): member for member in members}
    if len(named) < len(members):
        raise Damaged(f"{saved.place} has two members of one name")
    return named


def _members(saved: Field, law: Any) -> dict[str, Policy] | list[Policy]:
    named = _named(saved)
    if named is None:
        return [_policy(m, law if _needed(m) else None) for m in saved["members"].items()]
    needing = [name for name, member in named.items() if _needed(member)]
    if not isinstance(law, Mapping) and (len(needing) <= 1 and (law is not None or not needing)):
        law = dict.fromkeys(needing, law)
    if not isinstance(law, Mapping) or set(law) != set(needing):
        raise Misfit(_asking(saved, law))
    return {name: _policy(member, law.get(name)) for name, member in named.items()}


def _needed(saved: Field) -> str | None:
    """How `law` must look for this policy, if it needs one."""
    if "members" not in saved.typed(dict):
        return getattr(KINDS.get(saved["kind"].text()), "needs", None)
    named = _named(saved)
    if named is None:
        return next(filter(None, map(_needed, saved["members"].items())), None)
    laws = [f"{name!r}: {law}" for name, member in named.items() if (law := _needed(member))]
    return f"{{{', '.join(laws)}}}" if laws else None


def _asking(saved: Field, law: Any) -> str:
    given = list(law) if isinstance(law, Mapping) else type(law).__name__
    return (
        f"a user's function or plant is not saved, so {saved.place} needs law={_needed(saved)}"
        f"{'' if law is None else f', but got {given}'}"
    )
