"""A policy as a C99 header and source file, printed from the law that `simulate` runs."""

from __future__ import annotations

import math
import re
import textwrap
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robustune import compiler
from robustune.analysis.posing import PolicyLike
from robustune.compiler.c_text import Code
from robustune.compiler.graph import FLOAT
from robustune.describing import inputs
from robustune.describing.files import Place, path_of, write_whole
from robustune.describing.snapshot import shaped
from robustune.output.discretising import discretised
from robustune.output.saving import required_policy
from robustune.plants import Plant
from robustune.policies import Policy
from robustune.policies.policy import Law, Ports
from robustune.problem.wiring import Wiring

_MARK = "Written by robustune.export_c"  # a file without it is someone's own work
_MEMORY, _STEP = "state->memory", "state->k"

# A header of such a name would hide the system's, NAME_init is taken, or Windows has such a device.
_RESERVED = re.compile(
    "alloca|assert|complex|ctype|endian|errno|fcntl|features|fenv|float|inttypes|iso646|limits|locale"
    "|malloc|math|memory|newlib|pthread|reent|sched|setjmp|signal|stdalign|stdarg|stdatomic|stdbool"
    "|stddef|stdint|stdio|stdlib|stdnoreturn|strings?|tgmath|threads|time|uchar|unistd|wchar|wctype"
    r"|aio|atomic|cnd|mtx|sem|pthread_\w+|aux|con|nul|prn|com\d|lpt\d",
    re.IGNORECASE,
)

_HEADER = """\
{about}
#ifndef ROBUSTUNE_{name}_H
#define ROBUSTUNE_{name}_H

#ifdef __cplusplus
extern "C" {{
#endif

{constants}

typedef struct {{
{fields}
}} {name}_state;

/* Puts the controller at rest. Call it before the first step. */
void {name}_init({name}_state *state);

/* Sets the plant's inputs u from its outputs y and their references r, which may be NULL for zero.
 * Call it {when}. */
{signature};

#ifdef __cplusplus
}}
#endif

#endif
"""

_SOURCE = """\
/* {mark}. See {name}.h. */
#include "{name}.h"

#include <math.h>

{definitions}void {name}_init({name}_state *state)
{{
{init}
}}

{signature}
{{
{step}
}}
"""


def export_c(
    policy: PolicyLike,
    folder: Place,
    *,
    name: str = "controller",
    precision: compiler.Precision = "double",
    plant: Plant | None = None,
    dt: float | None = None,
) -> tuple[Path, Path]:
    """Write `NAME.h` and `NAME.c` into the folder, and return their paths.

    They define `NAME_state`, `NAME_init(&state)` and `NAME_step(&state, y, r, u)`, in `"double"` or
    `"float"`. An untuned policy takes its sizes and sample time from `plant`. A continuous policy
    with memory needs the sample time `dt`, and is sampled by Tustin's rule.
    """
    policy = required_policy(policy)
    inputs.require_64_bits()
    _require_name(name)
    if not isinstance(precision, str) or precision not in ("double", "float"):
        raise ValueError(f"precision is {precision!r}, but it must be 'double' or 'float'.")
    place = path_of(folder, "folder")
    paths = place / f"{name}.h", place / f"{name}.c"
    _require_ours(place, paths)
    policy, law, ports = _connected(policy, plant)
    notes = [repr(policy)]
    if precision == "float":
        _require_float_range(policy)
    if (period := _period(law, ports, dt)) != ports.dt:
        law, ports = discretised(law, policy._params, ports.ny, period), ports._replace(dt=period)
        notes += ["Designed in continuous time, and sampled by Tustin's rule."] * bool(
            np.size(law.memory)
        )
    texts = _printed(policy, law, ports, name, precision, notes)
    place.mkdir(parents=True, exist_ok=True)
    write_whole(dict(zip(paths, texts, strict=True)))
    return paths


def _printed(
    policy: Policy, law: Law, ports: Ports, name: str, real: compiler.Precision, notes: list[str]
) -> tuple[str, str]:
    start, NAME, code = np.ravel(law.memory).astype(float), name.upper(), Code(real, name)

    def step(k: jax.Array, memory: jax.Array, y: jax.Array, r: jax.Array) -> Any:
        params = jax.tree.map(jnp.asarray, policy._params)
        row = jnp.minimum(k, law.steps - 1) if law.steps else k  # JAX's indices wrap at 2³¹
        u, following = law.act(params, row, k * ports.dt, memory if start.size else (), y, r)
        return u, jnp.asarray(following, float)

    given = {_STEP: shaped(dtype=int), _MEMORY: shaped(start.size)}
    given |= dict.fromkeys("yr", shaped(ports.ny))
    try:
        source = compiler.c_source(
            step,
            given,
            ["u", _MEMORY],
            prefix=name,
            precision=real,
            counts=[_STEP],
            workspace="state->",
        )
    except compiler.Unsupported as error:
        raise ValueError(
            f"The policy cannot be exported, since it uses {error}, which only the XLA executor "
            "has. Write its law without that."
        ) from None

    fields, init, opening, closing = [], [], [], []
    if start.size:
        fields.append(f"{real} memory[{start.size}];")
        init.append(f"for (long i = 0; i < {start.size}; i++) {_MEMORY}[i] = 0;")
        values = enumerate(code.literals(start, FLOAT))
        init += [f"{_MEMORY}[{i}] = {value};" for i, value in values if start[i]]
    if _STEP in source.reads:
        fields.append("long long k; /* steps taken */")
        init.append(f"{_STEP} = 0;")
        closing.append(f"{_STEP}++;")
    for kind, array, size in source.arrays:  # here, they cannot overflow a small stack
        fields.append(f"{kind} {array}[{size}]; /* working space */")
        init.append(f"for (long i = 0; i < {size}; i++) state->{array}[i] = 0;")
    if not fields:
        fields.append("char unused; /* this controller has no memory */")
        init.append("state->unused = 0;")
        opening.append("(void)state;")
    opening += [f"(void){signal};" for signal in "yr" if signal not in source.reads]
    if "r" in source.reads:
        opening[:0] = [f"static const {real} zeros[{NAME}_NY] = {{0}};", "if (!r) r = zeros;"]

    constants = [
        f"NY {ports.ny} /* entries in y, and in r */",
        f"NU {ports.nu} /* entries in u */",
        *[f"DT {code.const(ports.dt, FLOAT).text} /* seconds a step */"] * bool(ports.dt),
        *[f"STEPS {law.steps} /* after these, the last row is held */"] * bool(law.steps),
    ]
    common = {
        "name": name,
        "signature": f"void {name}_step(\n    {name}_state *state,\n    const {real} y[{NAME}_NY],\n"
        f"    const {real} r[{NAME}_NY],\n    {real} u[{NAME}_NU])",
    }
    header = _HEADER.format(
        about=_comment([f"{_MARK}, which overwrites this file.", *notes]),
        constants="\n".join(f"#define {NAME}_{line}" for line in constants),
        fields=_indented(fields),
        when=f"every {NAME}_DT seconds" if ports.dt else "as often as you can",
        **common,
    )
    body = "\n".join(filter(None, [_indented(opening), source.body, _indented(closing)]))
    return header, _SOURCE.format(
        mark=_MARK, definitions=source.definitions, init=_indented(init), step=body, **common
    )


def _indented(lines: list[str]) -> str:
    return "\n".join(f"    {line}" for line in lines)


def _comment(paragraphs: list[str]) -> str:
    """Users' names are in here, so only characters that C gives no meaning in a comment remain."""
    safe = [re.sub(r"[^\w ()\[\]{}=,.:'+-]", "_", text, flags=re.ASCII) for text in paragraphs]
    filled = [textwrap.wrap(" ".join(text.split()), 96, max_lines=30) for text in safe]
    return "/* " + "\n *\n * ".join("\n * ".join(lines) for lines in filled) + "\n */"


def _connected(policy: Policy, plant: Plant | None) -> tuple[Policy, Law, Ports]:
    if plant is not None:
        wiring = Wiring({"plant": plant}, policy, None, "auto")
        return wiring.parameters.policy, wiring.law, wiring.ports
    if policy._ports is None:
        raise ValueError(
            "The policy is not tuned, so its sample time and sizes are not known. Pass plant=, "
            "or export a result of tuning."
        )
    return *policy.connected(policy._ports, "the loop it was tuned for"), policy._ports


def _period(law: Law, ports: Ports, dt: float | None) -> float:
    """The seconds between calls, or 0 if they do not matter."""
    if dt is None:
        if not ports.dt and (np.size(law.memory) or law.time_indexed):
            raise ValueError(
                "The policy is continuous and has memory or reads the time, so C needs a sample "
                "time. Pass dt=, or tune on plant.sampled(dt)."
            )
        return ports.dt
    period = inputs.number(dt, "dt", positive=True)
    if ports.dt and not math.isclose(period, ports.dt, rel_tol=1e-9):
        raise ValueError(f"The policy runs at dt={ports.dt:g}, not {period:g}. Leave dt out.")
    return ports.dt or period


def _require_name(name: Any) -> None:
    if not isinstance(name, str):
        raise TypeError(f"name is {name!r}, but it must be a string.")
    if not re.fullmatch(r"[A-Za-z]\w{0,49}", name, re.ASCII):
        raise ValueError(
            f"name is {name!r}, but it begins C identifiers, so it must be up to 50 ASCII letters, "
            "digits and underscores, with a letter first. Try one like 'pitch_loop'."
        )
    if _RESERVED.fullmatch(name):
        raise ValueError(f"name is {name!r}, which C or the system uses. Try '{name}_loop'.")


def _require_ours(folder: Path, paths: tuple[Path, Path]) -> None:
    if folder.exists() and not folder.is_dir():
        raise ValueError(
            f"folder is {folder}, which is a file. Give a folder, and a name with name=."
        )
    for path in paths:
        if (
            path.is_file()
            and (content := path.read_bytes()).strip()
            and _MARK.encode() not in content
        ):
            raise FileExistsError(
                f"{path} exists, and export_c did not write it. Move it, or choose another name."
            )


def _require_float_range(policy: Policy) -> None:
    for at, leaf in jax.tree.leaves_with_path(policy._params):
        if np.any(abs(leaf) > float(np.finfo(np.float32).max)):
            raise ValueError(
                f"policy.params{jax.tree_util.keystr(at)} reaches {abs(leaf).max():g}, which a "
                "float cannot hold. Use precision='double', or rescale it."
            )
