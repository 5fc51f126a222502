"""A run's report, in a real browser too."""

import math
import re
import shutil

import pytest
from playwright.sync_api import sync_playwright

import raykiln
from raykiln import sdk
from raykiln.reports.baselines import compare, verdicts
from raykiln.reports.drawing import draw
from raykiln.reports.history import History
from raykiln.runs.folder import RunFolder

MARKUP = '</title></pre>"><img src=dot.png><script>document.title=1</script>{{ 7 * 7 }} & é ' + "long" * 40
ROBUST = {"kind": "robust-rl", "env": {"name": "machine-replacement"}, "learner": {"name": "exact"}, "baseline": True}


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-proxy-server"]
    with sync_playwright() as playwright:
        yield (browser := playwright.chromium.launch(executable_path=program, args=flags))
        browser.close()


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a copy of the report alone in a folder, and holds it to what every report must do."""

    def open_report(run):
        (alone := tmp_path / "alone").mkdir(exist_ok=True)
        page, requests, complaints = browser.new_context(offline=True, bypass_csp=True).new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(address := f"file://{shutil.copy(run.dir / 'artifacts/report.html', alone)}")
        assert [each for each in requests if not each.startswith("data:")] == [address] and not complaints
        assert page.evaluate("[...document.images].every(each => each.naturalWidth > 0) && !document.scripts.length")
        page.evaluate("document.querySelector('details').open = true")
        for width in (1280, 375):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width
        return page

    return open_report


def test_a_report_shows_the_result_beside_its_baseline_offline_and_at_any_width(opened):
    run = raykiln.run(ROBUST, {"uncertainty.radius": 0.2}, local=True)
    page, result = opened(run), run.result
    assert result["baselines"]["not_robust"]["robust_gain"] == result["baseline_robust_gain"]
    own, other = map(float, page.locator("#baselines tr", has_text="robust_gain").locator(".number").all_inner_texts())
    assert (own, other) == pytest.approx((result["robust_gain"], result["baseline_robust_gain"]), rel=1e-4)
    assert "inside the uncertainty set" in page.inner_text("#assumptions")
    line = page.locator("#parts path.path").first.bounding_box()
    assert 200 < line["width"] < 375 and line["height"] > 20


def test_a_users_text_stays_text_and_a_secret_stays_out(work, opened, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", secret := "s3cr3t<&>value")
    changes = {"name": MARKUP[:200], "shows": "works:showing_text", "env.secrets": ["MY_TOKEN"]}
    page = opened(run := work("logging_text", changes, text=MARKUP))
    assert not run.record.warnings and page.title() == f"{MARKUP[:200]} · Raykiln"
    assert page.locator("img").count() == 1
    places = (".summary", "#warnings li", "#assumptions li", "#parts h3", "#parts td", "#parts pre", "#parts .legend")
    for place in (*places, "#parts figcaption", "#curves h3", "#result dd", "#baselines th", ".verdict"):
        assert any(MARKUP in each for each in page.locator(place).all_text_contents()), place
    assert secret not in page.text_content("body")


@pytest.mark.parametrize(("shows", "error"), [("failing_to_show", "KeyError"), ("showing_nonsense", "ValueError")])
def test_a_kinds_broken_report_costs_only_its_own_parts(work, shows, error):
    run = work("scoring", {"shows": f"works:{shows}"}, result={"val_rmse": 0.125})
    assert (run.status, run.result) == ("succeeded", {"val_rmse": 0.125})
    assert run.record.warnings[0].startswith(f"The report lacks its kind's own parts: {error}")
    page = (run.dir / "artifacts/report.html").read_text()
    assert "0.125" in page and error in page and "Values that were not finite, 1 in all" in page


def test_a_report_that_cannot_be_written_loses_no_run(work, monkeypatch):
    monkeypatch.setattr("raykiln.reports.page.REPORT_FILE", "x" * 300)
    run = work("scoring", result={"val_rmse": 0.125})
    assert (run.status, run.result) == ("succeeded", {"val_rmse": 0.125})
    assert run.record.warnings[-1].startswith("The report could not be written: OSError")


def test_a_result_that_uses_the_word_baselines_otherwise_is_kept_and_shown(work):
    run = work("scoring", result={"baselines": ["first", "second"]})
    assert run.result == {"baselines": ["first", "second"]} and not run.record.warnings
    assert "[first, second]" in (run.dir / "artifacts/report.html").read_text()


def test_a_sweep_has_a_report_of_its_ranking(work):
    tune = {"space": {"given.result.val_rmse": "grid(0.75, 0.25)"}}
    page = (work("scoring", {"tune": tune}, result={"val_rmse": 1}).dir / "artifacts/report.html").read_text()
    assert re.findall(r'<td class="number">(0\.\d+)</td>', page) == ["0.25", "0.75"]


def test_the_verdicts_say_plainly_where_a_baseline_wins():
    own = {"val_rmse": 1.0, "test_auc": 0.9, "val_gain": 3.0, "val_loss": math.nan, "rows": 5}
    first = {"val_rmse": 2.0, "test_auc": 0.95, "val_gain": 3.0, "val_loss": 8.0, "rows": 6}
    result = own | {"baselines": {"first": first, "second": {"val_rmse": 1.5, "test_auc": math.nan}}}
    assert [words for _, words in verdicts(compare(result, {"val/gain": "max"}))] == [
        "The baseline first beats this run on test_auc (0.95 against 0.9) and val_loss (8 against nan).",
        "The baseline first is as good as this run on val_gain (3).",
        "This run beats every baseline on val_rmse (1 against 1.5).",
    ]


def test_a_score_by_parts_gets_no_verdict():
    result = {"success": {"a": 1}, "val_success": 1, "baselines": {"first": {"success": {"a": 0}, "val_success": 0}}}
    assert [outcome for outcome, _ in verdicts(compare(result, {"val_success": "max"}))] == ["won"]


@pytest.mark.parametrize("log", [False, True])
def test_a_point_is_drawn_at_the_tick_of_its_value(log):
    values = [1, 10, 100, 1000] if log else [0, 10, 20, 30]
    drawing = draw(sdk.Chart("", {"line": list(enumerate(values))}, log_y=log))
    heights = [100 - float(spot.split(",")[1]) / 10 for spot in drawing.lines[0].path.split()]
    ticks = {float(label): place for place, label in drawing.y_ticks}
    assert heights == pytest.approx([ticks[value] for value in values], abs=0.1)


@pytest.mark.parametrize("values", [[0], [5, 5], [1e308, -1e308, 1], [0, 5e-324], [1, 1 + 1e-15], [-1, math.inf, 2]])
@pytest.mark.parametrize("log", [False, True])
def test_any_numbers_can_be_drawn(values, log):
    drawing = draw(sdk.Chart("", {"line": [*enumerate(values), *[(9, 5)] * log]}, log_y=log))
    assert all(0 <= float(each) <= 1000 for each in re.findall(r"-?\d+|nan|inf", drawing.lines[0].path))


def test_a_long_run_is_drawn_in_few_points_that_keep_its_spike(tmp_path):
    with (folder := RunFolder(sdk.Store(tmp_path))).journal(1) as journal:
        for step in range(20_000):
            journal.log(step, {"train/loss": 50 if step == 12_345 else 1})
    [chart] = History(folder).charts(sdk.Report(), "", "step")
    points = chart.series["train/loss"]
    assert len(points) <= 400 and [round(step, -2) for step, _, _, high in points if high == 50] == [12_300]


def test_a_reference_is_shown_and_gets_no_verdict():
    result = {"loss": 2.0, "baselines": {"exact": {"loss": 1.0}, "a": {"loss": 3.0}, "b": {"loss": 4.0}}}
    [comparison] = compare(result, {}, ["exact"])
    assert verdicts([comparison]) == [("won", "This run beats a and b on loss (2 against 3).")]
    assert (comparison.others["exact"], comparison.is_best(1.0), comparison.is_best(2.0)) == (1.0, False, True)
