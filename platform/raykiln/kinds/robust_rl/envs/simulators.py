"""Make a Gymnasium environment, with its physics changed if asked, and rewind it."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator

from raykiln.errors import InputError, suggest
from raykiln.kinds.robust_rl.envs.settings import EnvSettings
from raykiln.spec.imports import import_named

# Our name, MuJoCo's array, what its rows are, and whether a value scales them or replaces them.
_MUJOCO = {
    "mass": ("body_mass", "body", True),
    "friction": ("geom_friction", "geom", True),
    "damping": ("dof_damping", "joint", True),
    "stiffness": ("jnt_stiffness", "joint", False),
}
PERTURB, DELAY = "evaluation.perturb", "delay"
_LONGEST_DELAY = 1000
_PLAIN = (int, float, str, type(None), tuple, list, np.ndarray, np.generic)


def make_simulator(settings: EnvSettings, changes: Mapping[str, float] | None = None) -> tuple[Any, float]:
    """The environment, and the steps by which its actions are to be delayed.

    A change goes to the constructor if that takes it, and else to MuJoCo's model or to an attribute.
    """
    name, changes = settings.id or "", dict(changes or {})
    try:
        make = constructor = _constructor(settings)
        if not settings.is_import_path:
            make = functools.partial(gymnasium.make, name, max_episode_steps=-1, disable_env_checker=True)
        taken = {*settings.params, *(inspect.signature(constructor).parameters if changes else ())}
        env = make(**settings.params | {key: changes.pop(key) for key in list(changes) if key in taken})
    except InputError:
        raise
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        advice = "Install Raykiln with its extra: pip install 'PATH[mujoco]'." if "mujoco" in str(error).lower() else ""
        raise InputError.at("env.id", f"{name} needs a package that is missing. {advice or error}") from None
    except Exception as error:
        raise InputError.at("env.id", f"{name} cannot be made: {type(error).__name__}: {str(error)[:300]}") from error
    if not isinstance(env, gymnasium.Env):
        raise InputError.at("env.id", f"{name} returned a {type(env).__name__}. Return a gymnasium.Env.")
    layer = env
    while isinstance(layer, gymnasium.Wrapper):
        if isinstance(layer, gymnasium.wrappers.TimeLimit):
            layer._max_episode_steps = sys.maxsize
        layer = layer.env
    delay = 0 if DELAY in _numbers(env.unwrapped) else changes.pop(DELAY, 0)
    if not 0 <= delay <= _LONGEST_DELAY:
        raise InputError.at(
            f"{PERTURB}.{DELAY}", f"{delay:g} is not a possible delay. Give 0 to {_LONGEST_DELAY:,} steps."
        )
    for key, value in changes.items():
        _change(env.unwrapped, key, value, name)
    return env, delay


def nominal_value(settings: EnvSettings, core: Any, key: str) -> float | None:
    """What a parameter is when nothing changes it, if that is one number."""
    registered = {} if settings.is_import_path else gymnasium.spec((settings.id or "").rpartition(":")[2]).kwargs
    defaults = {name: each.default for name, each in inspect.signature(_constructor(settings)).parameters.items()}
    values = {DELAY: 0.0} | _numbers(core)
    if _is_mujoco(core) and (quantity := _MUJOCO.get(key.partition(":")[0])):
        values[key] = 1.0 if quantity[-1] else None
    value = (values | defaults | registered | settings.params).get(key)
    return value if isinstance(value, int | float) else None


def _numbers(core: Any) -> dict[str, Any]:
    held = vars(type(core)) | vars(core)
    return {name: value for name, value in held.items() if type(value) in (int, float) and not name.startswith("_")}


def _constructor(settings: EnvSettings) -> Any:
    if settings.is_import_path:
        return import_named(settings.id or "", "env.id")
    module, _, registered = (settings.id or "").rpartition(":")
    if module:
        __import__(module)
    entry = gymnasium.spec(registered).entry_point
    return load_env_creator(entry) if isinstance(entry, str) else entry


def _is_mujoco(core: Any) -> bool:
    return hasattr(getattr(core, "model", None), "body_mass")


def _change(core: Any, key: str, value: float, name: str) -> None:
    quantity, _, part = key.partition(":")
    if _is_mujoco(core) and quantity in _MUJOCO:
        _change_mujoco(core, quantity, part, value)
        return
    if key not in (numbers := _numbers(core)):
        choices = [*numbers, *(_MUJOCO if _is_mujoco(core) else ()), DELAY]
        advice = suggest(key, choices) + " Or give its constructor such an argument." * (len(choices) == 1)
        raise InputError.at(f"{PERTURB}.{key}", f"{name} has no such parameter. {advice}")
    setattr(core, key, int(value) if type(getattr(core, key)) is int and value % 1 == 0 else value)
    if type(core).__name__ == "CartPoleEnv" and key in ("masspole", "masscart", "length"):
        core.total_mass, core.polemass_length = core.masspole + core.masscart, core.masspole * core.length


def _change_mujoco(core: Any, quantity: str, part: str, value: float) -> None:
    import mujoco

    model, (array, rows_are, scales) = core.model, _MUJOCO[quantity]
    key = f"{PERTURB}.{quantity}{':' * bool(part)}{part}"
    if value < 0 or (value == 0 and quantity == "mass"):
        raise InputError.at(key, f"{value:g} is not a possible {quantity}. Give a larger value.")
    count = {"body": model.nbody, "geom": model.ngeom, "joint": model.njnt}[rows_are]
    names = [getattr(model, rows_are)(index).name for index in range(count)]
    if part and part not in names:
        raise InputError.at(key, f"the model has no {rows_are} {part!r}. {suggest(part, filter(None, names))}")
    chosen = np.array([not part or name == part for name in names])
    if quantity == "stiffness" and not part:  # A spring on a root joint would tie the body to where it started.
        chosen = np.isin(np.arange(count), model.actuator_trnid[:, 0])
    rows = chosen[model.dof_jntid] if quantity == "damping" else chosen
    getattr(model, array)[rows] = getattr(model, array)[rows] * value if scales else value
    if quantity == "mass":
        model.body_inertia[rows] *= value
    mujoco.mj_setConst(model, core.data)


def bookmark(env: Any) -> Callable[[], None]:
    """A function that puts the environment back where it is now. Its random numbers go on."""
    core = env.unwrapped
    if hasattr(core, "get_state") and hasattr(core, "set_state"):
        state = copy.deepcopy(core.get_state())
        return lambda: core.set_state(state)
    if _is_mujoco(core):
        import mujoco

        data = copy.copy(core.data)
        return lambda: mujoco.mj_copyData(core.data, core.model, data)
    plain = {name: copy.copy(held) for name, held in vars(core).items() if isinstance(held, _PLAIN)}
    return lambda: vars(core).update(plain)
