from raykiln.api.health import judge
from raykiln.kinds.mesh.kind import TRANSOLVER

PLACES = {"storage": "s3://bucket"}


def node(host, **changes):
    seen = {"host": host, "cpus": 8, "gpus": 1, "gpus_present": 1, "gpus_usable": 1, "missing": []}
    seen |= {"versions": {"torch": "2.13.0+cu130"}, "compiler": True, "free_disk_gib": 99, "stores": {"storage": None}}
    return seen | changes


def test_each_fault_names_its_nodes_and_a_fix():
    nodes = [
        node("head", versions={"torch": "2.13.0+cpu"}),
        node("old", versions={"torch": "2.12.0"}),
        node("blind", gpus_usable=0),
        node("idle", gpus=0),
        node("bare", missing=["pyvista"]),
        node("plain", compiler=False),
        node("full", free_disk_gib=1),
        node("locked", stores={"storage": "It was refused."}),
        {"host": "broken", "error": "No module named 'pydantic'"},
    ]
    assert {each.level for each in judge([nodes[0], node("fine")], [TRANSOLVER], PLACES)} == {"ok"}
    for faulty in nodes[1:]:
        [finding] = [each for each in judge([nodes[0], faulty], [TRANSOLVER], PLACES) if each.level != "ok"]
        assert faulty["host"] in finding.message and finding.fix
