import numpy as np
import pandas as pd
import pytest
import simulations

import raykiln
from raykiln.checks.job import load_job
from raykiln.kinds.events.hawkes import Hawkes
from raykiln.kinds.events.log import Log
from raykiln.kinds.events.process import Process
from raykiln.kinds.events.reading import preflight, split
from support.table_runs import job_on, refusal, run_on, with_cell

FRAME = simulations.hawkes([0.2, 0.02], [[0, 0], [0.7, 0]], 3.0, 12, 150, 0).round(3)
NAMED = FRAME.assign(type=np.array(["heat", "fan"])[FRAME["type"]])
START = pd.Timestamp("2026-01-01")


def test_units_dates_and_the_rows_order_change_only_the_scores_unit(tmp_path):
    def scores(times, **data):
        frame = FRAME.assign(time=times).sample(frac=1, random_state=len(data))
        found = run_on(tmp_path, "events", {"train": frame, **data}, steps=5).result["baselines"]
        return np.array([each["val_log_likelihood"] for each in found.values()])

    milliseconds = (FRAME["time"] * 1000).round().astype(int)
    dates = (START + pd.to_timedelta(milliseconds * 3600, "ms")).dt.tz_localize("UTC").dt.tz_convert("Europe/Paris")
    expected = scores(FRAME["time"])
    assert scores(1_790_000_000 * 10**9 + milliseconds, type="type") + np.log(1000) == pytest.approx(expected, abs=1e-4)
    assert scores(dates, time_unit="hours") == pytest.approx(expected, abs=1e-4)


def test_a_run_says_what_sets_off_what_and_predicts_each_row_in_its_place(tmp_path):
    frame = NAMED.assign(time=START + pd.to_timedelta(FRAME["time"], "D")).sample(frac=1, random_state=0)
    run = run_on(tmp_path, "events", {"train": frame}, steps=5, serve="hawkes")
    links = run.folder.artifacts.read_json("excitation.json")
    assert links["types"] == ["fan", "heat"] and np.array(links["children"]) == pytest.approx(
        np.array([[0, 0.7], [0, 0]]), abs=0.12
    )
    found = raykiln.predict(run, tmp_path / "train.csv")
    assert found["sequence"].astype(int).tolist() == frame["sequence"].tolist()
    by_type = found.groupby(frame["type"].to_numpy())["probability_fan"].mean()
    assert by_type["heat"] > by_type["fan"] + 0.15
    waits = (pd.to_datetime(found["next_time"]) - frame["time"].to_numpy()) / pd.Timedelta(days=1)
    assert waits.tolist() == pytest.approx(found["wait"].tolist())
    last = raykiln.predict(run, frame, last=True)
    assert sorted(last["time"]) == sorted(frame.groupby("sequence")["time"].max())
    with pytest.raises(raykiln.InputError, match="Row 3 has 'smoke'"):
        raykiln.predict(run, strange := with_cell(NAMED.assign(time=START), 2, "type", "smoke"))
    assert len(raykiln.predict(run, strange, unseen="skip")) == len(strange) - 1


def test_the_network_wins_where_events_are_regular(tmp_path):
    times = np.random.default_rng(0).gamma(20, 0.05, 1000).cumsum()
    run = run_on(tmp_path, "events", {"train": pd.DataFrame({"time": times})}, steps=60, lr=0.05)
    assert run.result["served"] in ("neural", "residual")
    assert run.result["val_log_likelihood"] > run.result["baselines"]["hawkes"]["val_log_likelihood"] + 0.1


def test_coarse_times_of_a_poisson_process_give_no_arm_a_false_gain(tmp_path):
    days = np.random.default_rng(0).integers(0, 300, 1500)
    run = run_on(tmp_path, "events", {"train": pd.DataFrame({"time": days})}, steps=60, lr=0.05)
    assert run.result["val_log_likelihood"] < run.result["baselines"]["poisson"]["val_log_likelihood"] + 0.02
    assert "have the time of the one before" in run.warnings()[0]


def test_customers_who_are_watched_to_the_end_get_their_true_wait(tmp_path):
    frame = simulations.hawkes([1 / 500], [[0]], 1, 4000, 365, 0)
    assert "set data.end to log" in raykiln.check(job_on(tmp_path, "events", {"train": frame}), deep=True).warnings[0]
    run = run_on(tmp_path, "events", {"train": frame, "end": "log"}, steps=20)
    found = raykiln.predict(run, frame, now=365)
    assert len(found) == frame["sequence"].nunique() and found["wait"].median() == pytest.approx(500, rel=0.15)
    assert found["next_time"].tolist() == pytest.approx((365 + found["wait"]).tolist())
    assert run.result["spectral_radius"] < 0.3
    with pytest.raises(raykiln.InputError, match="That is after now=100"):
        raykiln.predict(run, frame, now=100)


@pytest.mark.parametrize(("form", "keys"), [("%Y%m%d", {}), ("%d/%m/%Y", {"time_format": "%d/%m/%Y"})])
def test_dates_in_other_forms_are_dates(tmp_path, form, keys):
    days = np.sort(np.random.default_rng(0).integers(0, 900, 200))
    frame = pd.DataFrame({"time": (START + pd.to_timedelta(days, "D")).strftime(form)})
    logs = preflight(load_job(job_on(tmp_path, "events", {"train": frame, **keys})).job, 1, None).data
    assert logs.held_out["val"].times.tolist() == (days - days[0]).tolist() and logs.train.is_coarse()


def test_a_placeholder_date_is_pointed_out(tmp_path):
    frame = with_cell(FRAME.assign(time=FRAME["time"] + 1e6), 40, "time", 0)
    assert "train.csv:42" in raykiln.check(job_on(tmp_path, "events", {"train": frame}), deep=True).warnings[0]


def test_one_long_sequence_is_cut_by_time_and_keeps_its_history():
    log = Log.of(np.zeros(100), np.arange(100.0), np.zeros(100, int), 1)[0]
    train, val = split(log, 0.2)
    assert (len(train), len(val), np.flatnonzero(val.scored).tolist()) == (80, 100, list(range(80, 100)))


def test_a_few_sequences_that_are_watched_to_the_end_are_cut_at_one_time(tmp_path):
    frame = pd.DataFrame({"sequence": [0] * 81 + [1] * 20, "time": [*range(81), *range(10, 30)]})
    logs = preflight(load_job(job_on(tmp_path, "events", {"train": frame, "end": "log"})).job, 1, None).data
    watched = [each.gaps[each.scored].sum() for each in (logs.train, logs.held_out["val"])]
    assert watched == [60 + 50, 20 + 20] and logs.held_out["val"].counted.sum() == 20


def test_poisson_has_the_known_score_on_the_earthquakes(test_data):
    files = {
        key: str(test_data / f"events/earthquake-{name}.csv")
        for key, name in (("train",) * 2, ("val", "dev"), ("test",) * 2)
    }
    logs = preflight(load_job({"kind": "events", "data": files}).job, 1, None).data
    scores = [
        Process(Hawkes.fit(logs.train, np.array(each))).log_likelihood(logs.held_out["test"])
        for each in ([], [4.0], [0.2, 2, 20])
    ]
    assert logs.held_out["test"].scored.sum() == 13_852
    assert scores[0] == pytest.approx(-2.29035, abs=1e-5) and scores[1:] == pytest.approx([-1.877, -1.837], abs=2e-3)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"train": with_cell(FRAME, 3, "time", None)}, "train.csv:5 has an empty cell in column 'time'"),
        ({"train": with_cell(FRAME, 3, "type", None)}, "train.csv:5 has an empty cell in column 'type'"),
        ({"train": FRAME.assign(time="01/02/2024")}, "train.csv:2 has '01/02/2024'"),
        ({"train": NAMED, "test": with_cell(NAMED, 6, "type", "smoke")}, "test.csv:8 has 'smoke'"),
        ({"train": FRAME.assign(time=5)}, "leaves 0 gaps"),
        ({"train": FRAME.head(8)}, "has 8 events"),
        ({"train": FRAME, "sequence": "machine"}, "no column 'machine'"),
        ({"train": FRAME.assign(type=range(len(FRAME)))}, "the most is 200"),
        ({"train": FRAME, "time_unit": "hours"}, "is for dates"),
    ],
)
def test_a_log_that_cannot_be_read_is_refused(tmp_path, data, words):
    assert words in refusal(tmp_path, "events", data)
