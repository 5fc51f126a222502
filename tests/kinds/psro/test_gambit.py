"""Games from Gambit's files, against values that were worked out by hand."""

import shutil
from pathlib import Path

import pyspiel
import pytest

import raykiln
from raykiln.checks.job import load_job
from raykiln.engines.tasks.parallel_map import IN_THIS_PROCESS
from raykiln.errors import InputError
from raykiln.kinds.psro import trained
from raykiln.kinds.psro.games.catalogue import load_game
from raykiln.kinds.psro.plan import preflight, random_play
from raykiln.kinds.psro.training import train
from raykiln.runs.attempt import Attempt
from raykiln.runs.staged import Manifest, Staged
from raykiln.spec.placement import Placement
from raykiln.storage.store import Store
from support.equilibria import iterate, psro_job
from support.runs import make_run

CASES = Path(__file__).parents[2] / "fixtures/cases"
TREE = 'EFG 2 R "a \\"title\\"" { "One" "Two" }\n'
TABLE = 'NFG 1 R "" { "One" "Two" } '


def job_of(folder, text, encoding="utf-8", **values):
    (folder / "game.txt").write_bytes(text.encode(encoding))
    game = {"name": "nfg_game" if "NFG" in text else "efg_game", "params": {"filename": str(folder / "game.txt")}}
    return psro_job(**{"game": game, "oracle": {"name": "exact"}, "iterations": 8, **values})


def solved(job):
    measures = list(iterate(job))[-1].measures
    assert measures["nash_conv"] < 1e-9
    return measures["value/0"], measures["value/1"]


@pytest.mark.parametrize(("name", "value"), [("bluff", 0.2), ("guess", 1 / 7), ("guess-table", 1 / 7)])
def test_a_file_beside_the_job_is_solved_from_any_folder(name, value):
    assert solved(load_job(CASES / f"{name}.yaml").job) == pytest.approx((value, -value))


# Each is the zero-sum table [[3, -1], [-2, 1]], whose value is 1/7, with something added.
@pytest.mark.parametrize(
    ("text", "values"),
    [
        pytest.param(
            TREE + 'p "" 1 1 "" { "a" "b" } 1 "fee" { 10 20 }  p "" 2 1 "" { "a" "b" } 2 "" { 3, -3 }\n'
            't "" 0  t "" 3 "" { -4 4 }  p "" 2 1 "" { "a" "b" } 0  t "" 4 "" {-2,2}  t "" 5 "" {1,-1}',
            (10 + 1 / 7, 20 - 1 / 7),
            id="payoffs at inner nodes, and a leaf with none",
        ),
        pytest.param(
            TREE + '"a comment\nof two lines"\n\tp "" 1 7 "" { "" "" } 0\n\tp "" 2 40 "x" { "" "" } 0\n'
            't "" 1 "" { 3 -3 }  t "" 2 "" { -1 1 }  p "" 2 40 0  t "" 3 "" { -2 2 }  t "" 4 "" { 1 -1 }',
            (1 / 7, -1 / 7),
            id="gaps, actions without names, and listed once",
        ),
        pytest.param(
            TREE.replace(" R ", " D ") + 'c "" 1 "" { "x" 0.333 "y" 0.333 "z" 0.333 } 0  t "" 1 "w" { 3/2 -3/2 }\n'
            'c "" 1 0  t "" 1  t "" 1 "w"  t "" 0\n'
            'p "" 1 1 "" { "a" "b" } 0  p "" 2 1 "" { "a" "b" } 0  t "" 2 "" { 3e0 -3. }  t "" 3 "" { -1 +1 }\n'
            'p "" 2 1 "" 0  t "" 4 "" { -4/2 2 }  t "" 5 "" { 1 -1 }',
            ((1.5 + 1 + 1 / 7) / 3, -(1.5 + 1 + 1 / 7) / 3),
            id="chance, fractions and outcomes by number",
        ),
        pytest.param(
            TREE + 'p "" 2 1 "" { "a" "b" } 0  t "" 1 "" { 5 1 }  t "" 1 "" { 7 2 }',
            (7, 2),
            id="one player never moves",
        ),
        pytest.param(TABLE + "{ 2 3 }\n3 -3 -2 2 -1 1 1 -1 9 -9 18/2 -9", (1 / 7, -1 / 7), id="payoffs, with counts"),
        pytest.param(
            TABLE + '{ { "a" "b" } { "a" "b" "c" } } "note"\n3 -3 -2 2 -1 1 1 -1 9 -9 9 -9\n',
            (1 / 7, -1 / 7),
            id="payoffs, with names",
        ),
        pytest.param(
            TABLE + '{ 2 2 } { { "" 2, -2 } { "" -3, 3 } { "" -2 2 } } 1 2 3 0',
            (1 / 7 - 1, 1 - 1 / 7),
            id="outcomes, and a cell with none",
        ),
    ],
)
def test_the_whole_format_is_read(tmp_path, text, values):
    assert solved(job_of(tmp_path, text)) == pytest.approx(values)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_windows_files_are_read(tmp_path, encoding):
    text = (CASES / "bluff.efg").read_text().replace("\n", "\r\n").replace("weak", "faiblé")
    assert solved(job_of(tmp_path, text, encoding)) == pytest.approx((0.2, -0.2))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_in_a_rare_encoding_is_refused_with_the_fix(tmp_path, encoding):
    with pytest.raises(InputError, match=r"game\.txt is not text in UTF-8.*Save it as UTF-8"):
        solved(job_of(tmp_path, (CASES / "bluff.efg").read_text(), encoding))


LEAVES = 't "" 1 "" { 1 -1 }\nt "" 2 "" { 2 -2 }\n'
MOVE = 'p "" 1 1 "" { "a" "b" } 0\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "game.txt:1: the file ends where"),
        ("a,b\n1,2", "game.txt:1: expected a Gambit file's first word"),
        ('EFG 2 R "" { "a" "b" "c" }', "has 3 players"),
        (TREE + MOVE + 't "" 0', "game.txt:3: the file ends where a node"),
        (TREE + MOVE + LEAVES + 't "" 0', "game.txt:5: expected the file's end"),
        (TREE + MOVE + 't "" 9\nt "" 0', "game.txt:3: outcome 9 has no payoffs"),
        (TREE + MOVE + 't "" 1 "" { 1,5 -1,5 }', "game.txt:3: an outcome has 4 payoffs"),
        (TREE + MOVE + 't "" 1 "" { 1/0 nan }', "expected a payoff"),
        (TREE + 'p "" 1 1 0', "lists no actions at its first node"),
        (TREE + MOVE + 'p "" 1 1 "" { "b" "a" } 0', "in the same order"),
        (TREE + 'c "" 1 "" { "a" 1/2 "b" 1/3 } 0\n' + LEAVES, "game.txt:2: chance's probabilities (0.5, 0.333333)"),
        (TREE + 'p "" 1 1 "" { "a" } 0\n' * 6000, "more than 5,000 moves deep"),
        (TABLE + "{ 100000000 100000000 } 1 2", "the file ends where one of 20,000,000,000,000,000 payoffs"),
        (TABLE + "{ 1 1 } 1,5 2,5", "expected the file's end after the 1 by 1 table"),
        (TABLE + '{ 1 1 } { { "" 1 2 } } 2', "there is no outcome 2"),
    ],
    ids=lambda text: text[-25:],
)
def test_a_mistake_is_named_with_its_line(tmp_path, capfd, text, message):
    with pytest.raises(InputError) as error:
        raykiln.check(job_of(tmp_path, text).values())
    assert message in str(error.value) and not capfd.readouterr().err


def test_a_network_can_read_a_tree_that_starts_with_chance():
    job = load_job(CASES / "bluff.yaml", {"oracle.name": "ppo"}).job
    assert preflight(job, 1, None).plan.facts["observation_size"] == 7
    assert set(random_play(job)[0][:, 0]) == {-3, -1, 1, 3}


def test_a_file_that_openspiel_reads_keeps_its_states_and_actions(tmp_path):
    text = pyspiel.get_kuhn_poker_efg_data()

    def everything(state):
        player = state.current_player()
        here = (state.information_state_string(player), state.information_state_tensor(player)) if player >= 0 else ()
        return here, state.returns(), {action: everything(state.child(action)) for action in state.legal_actions()}

    ours, theirs = load_game(job_of(tmp_path, text).game).spiel, pyspiel.load_efg_game(text)
    assert everything(ours.new_initial_state()) == everything(theirs.new_initial_state())


def test_the_file_is_staged_and_its_payoffs_are_in_the_fingerprint(tmp_path):
    (tmp_path / "job.yaml").write_text("kind: psro\ngame: {name: 'efg_game(filename=guess.efg)'}")
    file = Path(shutil.copy(CASES / "guess.efg", tmp_path))
    job = load_job(tmp_path / "job.yaml").job
    assert job.local_files() == {str(file): [file]}
    assert Staged(Manifest("", [str(file)], {}), Path("/node")).relocate(job).game.file == f"/node{file}"
    before = preflight(job, 1, None)
    file.write_text(file.read_text().replace("3, -3", "4, -4"))
    after = preflight(job, 1, None)
    assert before.fingerprint != after.fingerprint and before.parts[str(file)] != after.parts[str(file)]
    file.unlink()
    with pytest.raises(InputError, match=r"game\.params\.filename: there is no file"):
        raykiln.check(tmp_path / "job.yaml")


@pytest.mark.parametrize("name", ["guess.efg", "guess.nfg"])
def test_the_workers_and_the_export_need_no_file(tmp_path, name):
    job = job_of(tmp_path, (CASES / name).read_text(), iterations=4)
    run, data, export = make_run(tmp_path, job), preflight(job, 1, None).data, Store(tmp_path / "export")
    (tmp_path / "game.txt").unlink()
    result = train(Attempt(job, run, 1, Placement(1), data=data), IN_THIS_PROCESS)
    trained.load_model(run).save(export)
    population = trained.Population.load(export)
    assert result["values"] == pytest.approx([1 / 7, -1 / 7])
    assert population.action_probabilities(population.new_initial_state(), 0) == pytest.approx({0: 3 / 7, 1: 4 / 7})
    assert population.player(0).act(population.new_initial_state()) in (0, 1)
    assert population.play(4000).mean(axis=0) == pytest.approx([1 / 7, -1 / 7], abs=0.12)
    if name == "guess.nfg":
        assert result["strategies"][1] == pytest.approx([2 / 7, 5 / 7])


def test_bargaining_takes_its_instances_from_beside_the_job(tmp_path):
    (tmp_path / "job.yaml").write_text("kind: psro\ngame: {name: bargaining, params: {instances_file: one.txt}}")
    (tmp_path / "one.txt").write_text("1,2,3 8,1,0 4,0,2\n")
    assert len(load_game(load_job(tmp_path / "job.yaml").job.game).spiel.new_initial_state().chance_outcomes()) == 1
