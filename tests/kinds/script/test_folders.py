"""A script's checkpoint folder and its outputs, on a disk and in a bucket."""

import pytest

import raykiln
from raykiln.errors import StorageError
from raykiln.kinds.script import node
from raykiln.kinds.script.saving import merge
from raykiln.kinds.script.watched_folder import Changes, Item, WatchedFolder

DESCRIBE = """
        def describe():
            found = {}
            for path in CHECKPOINTS.rglob("*"):
                what = os.readlink(path) if path.is_symlink() else "folder" if path.is_dir() else path.read_text()
                found[str(path)] = [what, path.is_file() and path.stat().st_mtime_ns]
            return found
"""


@pytest.fixture(params=["disk", "bucket"])
def storage(request, tmp_path):
    return request.getfixturevalue("bucket") if request.param == "bucket" else tmp_path / "runs"


def test_a_retry_and_a_resume_find_the_folder_as_it_was_left(job, storage):
    script = f"""{DESCRIBE}
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if attempt:
            assert describe() == json.loads((OUT / "left.json").read_text()), describe()
        if attempt == 0:
            for name in ("old/model", "new/model", "same", ".hidden", "manifest.json", "é [1].pt"):
                (CHECKPOINTS / name).parent.mkdir(exist_ok=True)
                (CHECKPOINTS / name).write_text(name)
            (CHECKPOINTS / "empty").mkdir()
            (CHECKPOINTS / "latest").symlink_to("new")
            (OUT / "draft").touch()
        if attempt == 1:
            subprocess.run(["rm", "-r", CHECKPOINTS / "old", CHECKPOINTS / ".hidden", OUT / "draft"], check=True)
            (CHECKPOINTS / "new/model").write_text("NEW/MODEL")
        if attempt == 2:
            raykiln.log({{"items": len(describe())}})
            subprocess.run(["find", CHECKPOINTS, "-mindepth", "1", "-delete"], check=True)
        (OUT / "left.json").write_text(json.dumps(describe()))
        if attempt in (0, 2):
            os.kill(os.getpid(), signal.SIGKILL)
        sys.exit(attempt == 1 and "a mistake")
        """
    with pytest.raises(raykiln.RunFailed, match="a mistake"):
        raykiln.run(job(script), storage=storage, local=True)
    run = raykiln.resume("job", storage=storage, local=True)
    assert (len(run.record.attempts), run.result) == (4, {"items": 7})
    assert list(run.folder.outputs.files()) == ["left.json"]
    assert not run.folder.store.exists(node.LIVE)


def test_a_folder_is_saved_while_the_script_runs_and_a_half_copied_one_is_never_restored(
    job, storage, monkeypatch, tmp_path
):
    saved, broken = tmp_path / "saved", tmp_path / "broken"
    script = f"""
        if AGAIN:
            raykiln.log({{name: int((CHECKPOINTS / name).read_text()) for name in "ab"}})
            sys.exit()
        for step in (1, 2):
            for name in "ab":
                (CHECKPOINTS / name).write_text(str(step))
            raykiln.log({{"step": step}}, step=step)
            wait_for(Path({str(saved)!r}).exists)
        """
    save = node.Node.save

    def save_half_of_the_second(self, names, checkpoint):
        if not saved.exists():
            digests = save(self, names, checkpoint)
            saved.touch()
            return digests
        save(self, [names[0][:1]], checkpoint)
        broken.touch()
        raise StorageError("The storage went away.")

    with monkeypatch.context() as patch, pytest.raises(raykiln.RunFailed, match="went away"):
        patch.setattr(node.Node, "save", save_half_of_the_second)
        raykiln.run(job(script, checkpoint={"every": 1}), storage=storage, local=True)
    run = raykiln.resume("job", storage=storage, local=True)
    # On a disk the script's own folder is still there.
    step = 1 if run.folder.store.remote else 2
    assert broken.exists() and (run.result["a"], run.result["b"]) == (step, step)


def test_a_folder_is_not_quiet_while_a_file_is_written_and_a_growing_log_does_not_count(tmp_path):
    folder = WatchedFolder(tmp_path)
    (tmp_path / "events.out.tfevents.1").write_text("1")
    assert folder.quiet_seconds({f"{tmp_path}/events.out.tfevents.1"}) is not None and not folder.has_unsaved_state()
    (tmp_path / "model.pt").write_text("half")
    assert folder.quiet_seconds({f"{tmp_path}/model.pt"}) is None and folder.has_unsaved_state()
    assert sorted(folder.take(afresh=False).files()) == ["events.out.tfevents.1", "model.pt"]
    (tmp_path / "events.out.tfevents.1").write_text("12")
    assert folder.is_as_taken()
    (tmp_path / "model.pt").write_text("whole")
    assert not folder.is_as_taken()


def test_the_nodes_folders_merge_as_if_they_were_one():
    before = {"step-1": Item(), "step-1/shard-0": Item(1), "step-1/shard-1": Item(1), "config": Item(1)}
    first = Changes({"step-2": Item(), "step-2/shard-0": Item(2), "state": Item(3)}, {"step-1", "step-1/shard-0"})
    second = Changes({"step-2": Item(), "step-2/shard-1": Item(2), "state": Item(4)}, set())
    kept, written, names = merge(before, [first, second])
    assert list(kept) == ["config"] and written["state"].size == 3
    assert names == [["step-2/shard-0", "state"], ["step-2/shard-1"]]


def test_a_fork_starts_with_a_copy_that_it_cannot_spoil_for_its_origin(job):
    file = job(
        """
        with open(CHECKPOINTS / "count", "a") as file:
            file.write("x")
        raykiln.log({"count": len((CHECKPOINTS / "count").read_text())})
        """
    )
    first = raykiln.run(file, local=True)
    assert raykiln.run(file, local=True, from_run=first).result == {"count": 2}
    assert first.folder.checkpoints.newest_whole().store.read("files/count") == b"x"


def test_what_a_script_writes_beside_its_code_is_kept_and_the_users_folder_is_left_alone(job):
    file = job("import helper; Path('model.pt').write_text('weights')")
    file.with_name("helper.py").touch()
    run = raykiln.run(file, local=True)
    assert (run.folder.store / "working-folder").files() == {"model.pt": 7}
    assert "wrote beside its code, such as model.pt" in run.logs()
    assert sorted(each.name for each in file.parent.iterdir()) == ["helper.py", "job.yaml", "train.py"]


def test_data_is_staged_and_is_also_where_it_lay_in_the_folder(job, monkeypatch):
    monkeypatch.setattr("raykiln.client.folder.MOST_BYTES", 5000)
    script = "raykiln.log({'given': len(open(sys.argv[1] + '/a.csv').read()), 'near': len(open('data/a.csv').read())})"
    file = job(script, command="python train.py {data.train}", data={"train": "data"}, stage_files=True)
    (file.parent / "data").mkdir()
    (file.parent / "data/a.csv").write_text("1" * 9000)
    assert raykiln.run(file, local=True).result == {"given": 9000, "near": 9000}


def test_a_resume_runs_the_stored_folder_until_it_is_given_the_new_one(job):
    with pytest.raises(raykiln.RunFailed):
        raykiln.run(job("sys.exit('old')"), local=True)
    job("raykiln.log({'mended': 1})")
    with pytest.raises(raykiln.RunFailed, match="old"):
        raykiln.resume("job", local=True)
    assert raykiln.resume("job", local=True, new_code=True).result == {"mended": 1}


def test_verify_finds_no_gap_in_a_script_that_resumes(job):
    script = """
        file = CHECKPOINTS / "state"
        done, total = json.loads(file.read_text()) if file.exists() else (0, 0)
        for step in range(done + 1, 9):
            raykiln.log({"total": (total := total + step)}, step=step)
            file.with_name("new").write_text(json.dumps([step, total]))
            file.with_name("new").replace(file)
            time.sleep(0.15)
        """
    file = job(script, steps=8)
    found = raykiln.verify(file, local=True)
    assert found.largest[1] == 0 and len(found.broken.record.attempts) == 2
