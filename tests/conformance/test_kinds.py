"""Every built-in kind is held to the conformance suite."""

from pathlib import Path

import pytest

import raykiln
from raykiln.plugins.interface import installed_kinds
from raykiln.testing import CHECKS, NotApplicable, Subject

DOCS = Path(__file__).parents[2] / "docs"
NOT_APPLICABLE = {
    "script": ("check_model", "check_export", "check_predict", "check_evaluate", "check_serve", "check_gpu"),
    "evaluate": (
        "check_model",
        "check_export",
        "check_predict",
        "check_evaluate",
        "check_serve",
        "check_other_seed",
        "check_resume",
        "check_gpu",
    ),
    "llm.long-context": ("check_other_seed",),
    "preferences": ("check_gpu",),
    "robot.imitate": ("check_gpu",),
}


@pytest.fixture(
    scope="module", params=[name for name, entry in installed_kinds().items() if entry.dist.name == "raykiln"]
)
def subject(request, tmp_path_factory, simulated_gpu):
    """A kind's page is the one whose title is its name."""
    [page] = (each for each in DOCS.glob("*.md") if each.read_text().startswith(f"# {request.param}\n"))
    folder = tmp_path_factory.mktemp("kind")
    if request.param == "evaluate":  # Its template names a model of the user's.
        job = {"kind": "preferences", "data": {"files": "example:comparisons.csv"}}
        raykiln.export(raykiln.run(job, local=True, storage=folder / "runs"), folder / "my-model")
    return Subject(request.param, folder, manual=page, gpu=simulated_gpu)


@pytest.mark.parametrize("check", CHECKS)
def test_a_kind_conforms(subject, check):
    if check.__name__ in NOT_APPLICABLE.get(subject.kind.name, ()):
        with pytest.raises(NotApplicable):
            check(subject)
    else:
        check(subject)
