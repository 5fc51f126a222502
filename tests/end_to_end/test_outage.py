"""A real run in a bucket, behind a proxy that fails."""

import itertools

import pytest

from support.pretraining import reference, tiny_job
from support.s3_proxy import DROP, LOSE_ANSWER, SLOW_DOWN, Cut, Proxy, serving

pytestmark = [pytest.mark.faults, pytest.mark.timeout(400)]


def test_a_run_rides_out_a_short_outage_and_starts_again_after_a_long_one(cluster, prose, bucket, s3_server, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("from raykiln.storage import outages; outages.LONG_SECONDS = 15")
    faults, cuts = (
        itertools.chain([DROP, SLOW_DOWN, LOSE_ANSWER] * 2, itertools.repeat(None)),
        itertools.cycle([True, False]),
    )

    def fault(request):
        if request.path.endswith("step-000000010.attempt-000001/manifest.json") and request.method == "PUT":
            return next(faults)
        if "step-000000020.attempt-000001/rank-00001" in request.path and request.method == "PUT":
            return DROP
        return Cut(100) if request.method == "GET" and "/rank-" in request.path and next(cuts) else None

    job = cluster.job("outage", **tiny_job(prose), checkpoint={"every": 10}, resources={"workers": 2})
    with serving(Proxy(s3_server["AWS_ENDPOINT_URL"])) as proxy:
        proxy.fault, env = fault, {"AWS_ENDPOINT_URL": proxy.url}
        run = cluster.json("run", job, f"env.vars.PYTHONPATH={tmp_path}", "--storage", bucket, env=env)
    first, second = run["history"]
    assert (first["outcome"], second["from_step"]) == ("the storage did not answer", 10)
    losses = dict(cluster.json("metrics", run["dir"])["train/loss"])
    assert losses == pytest.approx(dict(enumerate(reference(job)["losses"], start=1)), abs=1e-4)
