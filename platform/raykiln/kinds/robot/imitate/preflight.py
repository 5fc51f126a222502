"""Before the long work: the scene compiles, the factors fit it, and the expert succeeds in it."""

import hashlib
import math
from dataclasses import replace
from typing import Any

import numpy as np

from raykiln import sdk
from raykiln.kinds.robot.imitate.episodes import MOST_TRIES, Collector, Purpose, demonstrate, draw
from raykiln.kinds.robot.imitate.experts import expert_of
from raykiln.kinds.robot.imitate.frames import wrapped
from raykiln.kinds.robot.imitate.ranges import edges_of
from raykiln.kinds.robot.imitate.recordings import Recording, files_of, read_recordings
from raykiln.kinds.robot.imitate.retargeting import HandPath, Replay, path_of
from raykiln.kinds.robot.imitate.scene import Scene
from raykiln.kinds.robot.imitate.settings import FACTORS, ImitateJob


def _checked_scene(job: ImitateJob) -> Scene:
    scene = Scene.read(job.scene)
    for name, (low, high) in job.limits.items():
        if not low <= (value := scene.nominal[name]) <= high:
            problem = f"is [{low:g}, {high:g}], and the scene's own {name} is {value:g} ({FACTORS[name][0]})."
            raise sdk.InputError.at(f"factors.{name}", f"{problem} Ranges grow from there, so give limits around it.")
    if not edges_of(job.limits, scene.nominal):
        raise sdk.InputError.at("factors", "leave no room around the scene's own values. Widen their limits.")
    if (miss := scene.nominal_start.miss) <= job.scene.tolerance:
        problem = f"is {job.scene.tolerance:g} m, and the object starts {miss:.3g} m from the goal."
        raise sdk.InputError.at("scene.tolerance", f"{problem} Lower it, or move the goal.")
    if "size" in job.limits or any("size" in each for each in job.shifts.values()):
        scene.build(scene.nominal | {"size": 1.1 * scene.nominal["size"]})
    return scene


def _why_it_fails(collector: Collector, seed: int, advice: str = "Correct it, or raise scene.steps.") -> str | None:
    """None once it succeeds in the nominal scene."""
    misses, settings = [], collector.scene.settings
    episodes = [draw({}, seed, Purpose.CHECK, index) for index in range(2 * MOST_TRIES)]
    for episode in episodes:
        if (tried := demonstrate(collector.scene, collector.expert, collector.noise, episode)).succeeded:
            return None
        misses.append(tried.miss)
    problem = f"succeeds in none of {len(episodes)} episodes of the nominal scene"
    if collector.noise and any(map(replace(collector, noise=0).succeeds, episodes[:MOST_TRIES])):
        return f"{problem}, but does without noise. Lower demonstrations.noise ({collector.noise:g})."
    if min(misses) <= settings.tolerance:
        return f"{problem}, as the simulation blows up. Lower the file's timestep, or its actuators' gains."
    ending = f"After scene.steps ({settings.steps}) the object is at best {min(misses):.3g} m from the goal"
    return f"{problem}. {ending}, and scene.tolerance is {settings.tolerance:g}. {advice}"


def _path(recording: Recording, scene: Scene) -> HandPath:
    path = path_of(recording, scene)
    way = float(np.linalg.norm(np.diff(path.poses[:, :3], axis=0), axis=1).sum())
    if way > 2 * (reach := scene.settings.steps * scene.period * scene.settings.speed):
        problem = f"In {path.name} the hand goes {sdk.show(way)} m, and in an episode it can go {sdk.show(reach)} m."
        raise sdk.InputError.at("recordings", f"{problem} Check the units, or raise scene.steps.")
    return path


def _as_read(recording: Recording, path: HandPath) -> str:
    """What the user can hold against what really happened, to find the column that is wrong."""
    start, grips = path.placement, path.closed.any()
    facts = [
        f"lasts {sdk.show(recording.columns['time'][-1])} s",
        f"moves the object {sdk.show(math.dist(start.goal, start.object))} m from its first row to its last",
    ]
    if grips:
        pose = path.poses[path.closed.argmax()]
        place = f"{sdk.show(math.dist(pose[:3], start.object))} m from the object"
        turn = f"turned {math.degrees(wrapped(pose[3] - start.heading)):.0f}° from its frame"
        facts.append(f"{'begins closed' if path.closed[0] else 'first closes'} with the hand {place} and {turn}")
    advice = "If it was not so, check those columns' units, zeros, signs and stray rows. Else raise scene.steps."
    return f"As it was read, the recording {', '.join(facts[:-1])}, and {facts[-1]}. {advice}"


def _replay(recordings: list[Recording], scene: Scene, job: ImitateJob) -> tuple[Replay, list[str]]:
    """Of the recordings that succeed; and the warnings."""
    paths, warnings = [_path(each, scene) for each in recordings], []
    if unplaced := [each.name for each in recordings if "object_x" not in each.columns]:
        problem = f"{unplaced[0]} has no column object_x, so its object is taken to lie as in the scene's file."
        warnings.append(f"{problem} If it was recorded, name it in recordings.columns.")
    unturned = [each.name for each in recordings if "object_x" in each.columns and "object_yaw" not in each.columns]
    if unturned and scene.adapted.frame == "object":
        problem = f"{unturned[0]} has no column object_yaw, so its object is taken to be turned as in the scene's file."
        warnings.append(f"{problem} If it was recorded, name it in recordings.columns.")
    collectors = (Collector(scene, Replay(scene, [each]), job.demonstrations.noise) for each in paths)
    faults = [_why_it_fails(each, job.seed, _as_read(recordings[0], paths[0])) for each in collectors]
    if all(faults):
        raise sdk.InputError.at("recordings", " ".join([f"the replay of {paths[0].name} {faults[0]}", *warnings]))
    if failed := [path.name for path, fault in zip(paths, faults, strict=True) if fault]:
        names = "; ".join(failed[:5]) + "; …" * (len(failed) > 5)
        warnings.append(
            f"{len(failed)} of the {len(paths)} recordings fail in every replay, and are left out: {names}."
        )
    return Replay(scene, [path for path, fault in zip(paths, faults, strict=True) if not fault]), warnings


def check_inputs(job: ImitateJob) -> sdk.Plan:
    """The quick check, which plays no episode."""
    scene = _checked_scene(job)
    if job.recordings:
        files_of(job.recordings)
    elif job.expert and job.expert.scripted:
        expert_of(job.expert, scene)
    return sdk.Plan(_facts(job, scene))


def _facts(job: ImitateJob, scene: Scene) -> dict[str, Any]:
    facts = {"actions": list(scene.actions), "seconds_per_action": scene.period, "frame": scene.adapted.frame}
    return facts | {"nominal": {name: scene.nominal[name] for name in job.limits}}


def preflight(job: ImitateJob, workers: int, cache: sdk.Store) -> sdk.Prepared:
    scene, noise, warnings = _checked_scene(job), job.demonstrations.noise, list[str]()
    facts, contents = _facts(job, scene), {f"the scene's {name}": each for name, each in scene.files.items()}
    if job.expert:
        collector = Collector(scene, expert_of(job.expert, scene), noise)
        if fault := _why_it_fails(collector, job.seed):
            raise sdk.InputError.at("expert", fault)
    else:
        assert job.recordings
        recordings = read_recordings(job.recordings, scene.actions)
        replay, warnings = _replay(recordings, scene, job)
        collector, facts["recordings"] = Collector(scene, replay, noise), len(replay.paths)
        for number, each in enumerate(recordings, 1):
            contents[f"recording {number}, {each.name}"] = np.hstack(list(each.columns.values())).tobytes()
    parts = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    fingerprint = hashlib.sha256("".join(parts.values()).encode()).hexdigest()
    return sdk.Prepared(sdk.Plan(facts, tuple(warnings)), fingerprint, collector, parts)
