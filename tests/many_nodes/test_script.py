"""A script whose ranks are on two hosts that share no disk."""

import raykiln
from support.scripts import script_job

SCRIPT = """
    import shutil, socket, torch, torch.distributed as dist

    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.tensor(RANK + 1.0))
    held = sorted(str(each.relative_to(CHECKPOINTS)) for each in CHECKPOINTS.rglob("*") if each.is_file())
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    place = [os.environ[name] for name in ("GROUP_RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
    seen = [socket.gethostname(), place, held, open(sys.argv[1]).read()]
    (OUT / f"{attempt}-{RANK}.json").write_text(json.dumps(seen))
    raykiln.log({"total": total}, step=attempt)
    (CHECKPOINTS / f"step-{attempt}").mkdir()
    (CHECKPOINTS / f"step-{attempt}/shard-{RANK}").write_text("weights")
    if attempt == 1 and RANK == 0:
        shutil.rmtree(CHECKPOINTS / "step-0")
    dist.barrier()
    if attempt < 2:
        time.sleep(600) if RANK == 0 else os.kill(os.getpid(), signal.SIGKILL)
    dist.destroy_process_group()
"""


def test_ranks_on_two_hosts_find_each_other_and_their_merged_checkpoint_folder_in_s3(team, stack):
    (team.cwd / "rows.csv").write_text("a,b")
    values = {"command": "python train.py {data.rows}", "data": {"rows": "../rows.csv"}, "resources": {"workers": 2}}
    run = raykiln.run(script_job(team.cwd / "sharded", SCRIPT, **values))
    assert run.result == {"total": 3}
    assert [each.outcome for each in run.record.attempts] == ["rank 1 got SIGKILL"] * 2 + ["succeeded"]
    for attempt, held in enumerate([[], ["step-0/shard-0", "step-0/shard-1"], ["step-1/shard-0", "step-1/shard-1"]]):
        seen = [run.folder.outputs.read_json(f"{attempt}-{rank}.json") for rank in (0, 1)]
        assert {each[0] for each in seen} == {node.name for node in stack.workers}
        assert [each[1:] for each in seen] == [[[str(rank), "0", "1"], held, "a,b"] for rank in (0, 1)]
