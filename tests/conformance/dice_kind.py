"""A small kind that adds up throws of a die. Each attribute of this module is the kind with the flaw of that name."""

import random
import secrets

from pydantic import BaseModel

from raykiln.sdk import Count, Job, Kind, Objective, Progress, Settings, Stopped, model_folder

REMEMBERED = {}


class Dice(Settings):
    sides: Count = 1000


class LenientDice(BaseModel):
    sides: int = 1000


class DiceJob(Job):
    steps: Count = 4
    flaw: str
    dice: Dice = Dice()

    def gpu_workers(self):
        return 0

    def draws(self):
        return True

    def resumes_exactly(self):
        return self.flaw not in ("cannot_resume", "unseeded")


class LenientJob(DiceJob):
    dice: LenientDice = LenientDice()


def run(attempt):
    job, flaw, start = attempt.job, attempt.job.flaw, attempt.checkpoint
    seed = {"unseeded": secrets.token_hex(), "one_seed": 0}.get(flaw, job.seed)
    total = start.state["total"] if start and flaw not in ("forgetful", "cannot_resume") else 0
    with attempt.journal() as journal:
        for step in range(start.step + 1 if start else 1, job.steps + 1):
            total += random.Random(f"{seed} {step}").randint(1, job.dice.sides) / (flaw != "crashes")
            journal.log(step, {"total": total} | ({"surprise": 1} if flaw == "unlisted" else {}))
            journal.set_progress(Progress(step, job.steps))
            if flaw != "deaf" and attempt.stop_requested():
                journal.flush()
                attempt.folder.checkpoints.commit(step, attempt.number, {}, {"total": total}, keep=1)
                raise Stopped
    model_folder(attempt.folder).write_json("model.json", {"total": total, "flaw": flaw})
    return {} if flaw == "silent" else {"total": total}


def load_model(run):
    model = model_folder(run).read_json("model.json")
    return model["total"] + (model["flaw"] == "wrong_model")


def export(run, target):
    model = model_folder(run).read_json("model.json")
    REMEMBERED["total"] = model["total"]
    total = None if model["flaw"] == "export_in_memory" else model["total"] + (model["flaw"] == "wrong_export")
    target.write_json("total.json", total)


def load_export(folder):
    return folder.read_json("total.json") or REMEMBERED["total"]


def score(model, job, data):
    return {"total": model}


def __getattr__(flaw):
    if flaw.startswith("_"):
        raise AttributeError(flaw)
    # Only the flaws that bear on it pay for the export's fresh process.
    exports = flaw in ("whole", "cannot_resume", "wrong_export", "export_in_memory")
    return Kind(
        name="dice",
        summary="Add up throws of a die.",
        job=LenientJob if flaw == "lenient" else DiceJob,
        template=f"kind: dice\nflaw: {flaw}\nsteps: {0 if flaw == 'bad_template' else 4}\ndice: {{sides: 1000}}\n",
        objective=Objective("luck" if flaw == "no_objective" else "total", "max"),
        run="dice_kind:run",
        load_model=None if flaw == "silent" else "dice_kind:load_model",
        export="dice_kind:export" if exports else None,
        load_export="dice_kind:load_export",
        score=None if flaw == "unscored" else "dice_kind:score",
    )
