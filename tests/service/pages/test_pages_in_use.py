"""What a reader meets on the pages. The tests share one service, and each has runs of its own names."""

import json
import math
import re
import shutil
from itertools import pairwise
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from browsing import figure, update, watched_tab
from harness import SUPPORT, train
from listed_jobs import ListedJobs
from page_tasks import ODD_TITLE, TITLE
from raywake import InputError
from raywake.storage.metrics_log import HistoryWriter
from raywake.storage.path import StoragePath
from raywake_service.pages import report
from raywake_service.runs.lock import RunLock
from raywake_service.runs.sweep_record import SweepRecord, Trial, Validation
from serving import serving

pytestmark = pytest.mark.slow
PHONE = {"width": 360, "height": 640}
# The texts of cells that are split over lines, except where they may be: in long names and values.
BROKEN_CELLS = """() => [...document.querySelectorAll("td")].filter((cell) => {
    if (cell.querySelector(".wrapped, button, .badge")) return false;
    const range = document.createRange();
    range.selectNodeContents(cell);
    return new Set([...range.getClientRects()].map((box) => Math.round(box.top))).size > 1;
}).map((cell) => cell.textContent)"""
LOOKS = (
    """(paths) => paths.map((path) => getComputedStyle(path)).map((it) => it.stroke + it.strokeDasharray)"""
)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def jobs():
    with ListedJobs() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def service(store, jobs):
    options = "--code", SUPPORT, "--allow-task", "tasks:Regression"
    with serving(store, *options, cluster=jobs, token=None) as running:
        yield running


@pytest.fixture(scope="module")
def copy_of_run(store, tmp_path_factory):
    """Puts a stopped run with three averages into the store."""
    model = tmp_path_factory.mktemp("model") / "run"
    averages = "ema.averages={slow: {decay: 0.9}, fast: {decay: 0.5}}"
    train(model, "Regression", averages, "log.tensorboard=false")
    change_record(model, lambda record: record.update(status="stopped"))
    change_record(model, lambda record: record["config"]["train"].update(max_steps=9))
    return lambda name: shutil.copytree(model, store / name)


@pytest.fixture
def visit(page, service):
    return lambda view, **keys: page.goto(f"{service.url}/#/{view}?{urlencode(keys, doseq=True)}")


@pytest.fixture(params=["service", "report"])
def open_run(request, page, visit, store, tmp_path):
    """Gives a folder for a run, and a function that opens the run's page."""
    folder = store / request.node.name.translate(str.maketrans("[]", "--"))

    def show():
        if request.param == "service":
            return visit("run", name=folder.name)
        report.write_report([str(folder)], str(tmp_path / "report.html"))
        return page.goto((tmp_path / "report.html").as_uri())

    return folder, show


def log_losses(run, first, last, loss_at):
    writer = HistoryWriter(StoragePath.at(run), first - 1)
    for step in range(first, last + 1):
        writer.add({"step": step, "train/loss": loss_at(step)})
    writer.flush()


def change_record(run, change):
    record = json.loads((run / "run.json").read_text())
    change(record)
    (run / "run.json").write_text(json.dumps(record))


def submitted(run):
    """As if a job had trained it, and not the harness."""
    change_record(run, lambda record: record["config"]["workers"].update(count=1))
    return run


def message(page, text):
    return page.locator(".message", has_text=text)


def ups_and_downs(plot):
    """The height that a plot's line covers along its way."""
    heights = [float(y) for y in re.findall(r",([-\d.]+)", plot.locator(".curve").get_attribute("d"))]
    return sum(abs(after - before) for before, after in pairwise(heights))


def test_the_best_and_the_damage_are_named(page, open_run, cli):
    folder, show = open_run
    settings = "train.max_steps=30", "eval.every=1", "checkpoint.every=1", "checkpoint.keep=null"
    run = train(folder, "Regression", *settings, "ema.posthoc=true", "log.tensorboard=false")
    chosen = json.loads(cli("eval", folder, "--sigma-rel", "0.05,0.1,0.2", "--json")[1])["best_sigma_rel"]
    assert chosen != 0.2
    second = sorted(run.checkpoints, key=lambda item: item.metrics["val/ema/loss"])[1]
    run.checkpoint("best").folder.write("manifest.json", b"{")
    (history,) = folder.glob("metrics/*")
    history.write_bytes(history.read_bytes()[:-9])

    show()
    expect(page.get_by_text(f"Best checkpoint: step {second.step}, with the lowest")).to_be_in_viewport()
    expect(page.get_by_role("row").nth(1)).to_contain_text(f"{second.step} best")
    damaged = [re.compile("manifest.json is damaged"), re.compile(f"{history.name} is damaged")]
    expect(page.locator("p.warning")).to_have_text(damaged)
    expect(page.locator("h1")).to_contain_text("finished")
    expect(figure(page, "val loss").locator(".curve")).to_have_count(2)
    expect(page.get_by_text(f"The best width by val loss is {chosen} ")).to_be_visible()
    expect(figure(page, "val loss, by sigma_rel")).to_contain_text(f"at {chosen}, the best")
    assert "manifest.json is damaged" in cli("runs", folder)[2]


def test_a_slider_goes_through_the_pictures(page, open_run):
    folder, show = open_run
    train(folder, "page_tasks:Painter", "eval.every=2", "log.tensorboard=false")
    (folder / "images/step-00000004-val.samples.all.png").write_bytes(b"cut")
    show()
    for title in (ODD_TITLE, TITLE):
        picture = figure(page, title)
        expect(picture.get_by_alt_text(f"{title} at step 6")).to_have_js_property("naturalWidth", 6)
        picture.get_by_role("slider").press("ArrowLeft")
    expect(figure(page, ODD_TITLE).locator("img")).to_have_js_property("naturalWidth", 4)
    expect(picture).to_contain_text("Step 4 cannot be shown. Its file is damaged.")


def test_a_report_keeps_an_even_spread_of_the_pictures_that_fit(page, tmp_path, monkeypatch):
    train(tmp_path / "run", "page_tasks:Painter", "train.max_steps=9", "eval.every=1")
    monkeypatch.setattr(report, "PICTURE_STEPS", 3)
    monkeypatch.setattr(report, "PICTURE_BYTES", 30_000)
    (tmp_path / "run/images/step-00000001-large.png").write_bytes(bytes(20_000))
    report.write_report([str(tmp_path / "run")], str(tmp_path / "report.html"))
    page.goto((tmp_path / "report.html").as_uri())
    picture = figure(page, TITLE)
    for step in (9, 5, 1):
        expect(picture).to_contain_text(f"Step {step}Steps left out of this report: 6")
        picture.get_by_role("slider").press("ArrowLeft")
    expect(figure(page, "large")).to_contain_text("too large for a report")


def test_a_loss_that_is_not_finite_is_marked(page, open_run, copy_of_run):
    folder, show = open_run
    log_losses(copy_of_run(folder.name), 1, 200, lambda step: math.nan if step == 50 or step >= 100 else 2)
    show()
    plot = figure(page, "Training loss")
    expect(plot.locator("figcaption")).to_have_text("not finite since 100")
    expect(plot.locator(".not-finite")).to_be_visible()
    assert plot.locator(".curve").get_attribute("d").count("M") == 2  # broken at step 50
    plot.locator(".plot").hover(position={"x": 150, "y": 80})
    expect(plot.locator("figcaption")).to_have_text(re.compile(r"2 at \d+"))


def test_plots_zoom_smooth_and_take_a_log_scale(page, visit, copy_of_run):
    log_losses(copy_of_run("long"), 1, 5000, lambda step: 10 ** (-step / 1000) * (1 + step % 2))
    visit("run", name="long")
    plot = figure(page, "Training loss")
    expect(plot.locator("figcaption")).to_have_text("1e-5 at 5,000")
    page.get_by_label("Log scale").check()
    expect(plot.locator("text.y")).to_have_text(["1e-5", "1e-4", "0.001", "0.01", "0.1", "1"])
    rough = ups_and_downs(plot)
    page.get_by_label("Smoothing").fill("90")
    expect(plot.locator(".raw")).to_be_visible()
    assert 0 < ups_and_downs(plot) < rough / 10

    expect(page.get_by_text("Resume is not possible")).to_be_visible()  # the last part to take its place
    plot.scroll_into_view_if_needed()
    box = plot.locator(".plot").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.4, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.6, box["y"] + 50)
    page.mouse.up()
    expect(plot.locator("text.x")).to_have_text(["2,000", "2,500"])
    for label, step in {"From step": "2001", "To step": "2020"}.items():
        page.get_by_label(label).fill(step)
        page.keyboard.press("Enter")
    expect(plot.locator("circle")).to_have_count(20)  # which the whole curve does not have
    page.reload()
    expect(plot.locator("circle")).to_have_count(20)
    expect(page.get_by_label("Log scale")).to_be_checked()
    page.get_by_role("button", name="Reset zoom").click()
    expect(plot.locator("figcaption")).to_have_text("1e-5 at 5,000")


def test_a_live_update_keeps_the_pointer_the_focus_and_the_slider(page, visit, store):
    settings = "page_tasks:Painter", "checkpoint.keep=null", "log.tensorboard=false"
    train(store / "live", *settings)
    visit("run", name="live")
    slid, following, plot = (figure(page, title) for title in (TITLE, ODD_TITLE, "Training loss"))
    slid.get_by_role("slider").press("Home")
    focused = page.get_by_role("row", name=re.compile("^3 ")).get_by_role("button", name="base")
    focused.focus()
    plot.locator(".plot").hover(position={"x": 10, "y": 80})
    expect(plot.locator("figcaption")).to_have_text(re.compile("at 1$"))
    place = plot.bounding_box()
    # Playwright calls a handler only while the test calls Playwright, so updates wait for the training's end.
    page.route("**/v1/**", lambda route: route.continue_())
    train(store / "live", *settings, "train.max_steps=12")
    update(page)
    expect(following).to_contain_text("Step 12")
    expect(page.get_by_role("row", name=re.compile("^12 "))).to_be_visible()
    expect(plot.locator("circle")).to_have_count(12)
    expect(plot.locator("figcaption")).to_have_text(re.compile("at 1$"))
    expect(focused).to_be_focused()
    expect(slid).to_contain_text("Step 3")
    assert plot.bounding_box() == pytest.approx(place, abs=2)


def test_the_list_sorts_and_back_returns_to_it(page, visit, store, copy_of_run):
    for number in range(55):
        run = copy_of_run(f"study/trial-{number:02d}")
    log_losses(run, 7, 10, float)
    (store / "study-data/pictures").mkdir(parents=True)
    visit("runs")
    page.get_by_role("searchbox").fill("study")
    expect(page.get_by_text("1 to 50 of 55 in all")).to_be_visible()
    page.get_by_label("Compare study/trial-00").check()
    for first in ("study/trial-00", "study/trial-54"):
        page.get_by_role("button", name="Step").click()
        expect(page.locator("th[aria-sort]")).to_have_text("Step")
        expect(page.get_by_role("row").nth(1)).to_contain_text(first)
    page.get_by_role("button", name="Next page").click()
    page.get_by_label("Compare study/trial-53").check()
    page.get_by_role("link", name="study/trial-52").click()
    expect(page.locator("h1")).to_have_text("study/trial-52 stopped")
    expect(page.get_by_text("trains only runs at the top of its store")).to_be_visible()

    page.go_back()
    expect(page.get_by_text("51 to 55 of 55 in all")).to_be_visible()
    expect(page.get_by_role("searchbox")).to_have_value("study")
    expect(page.get_by_label("Compare study/trial-53")).to_be_checked()
    page.get_by_role("button", name="Compare").click()
    expect(page.locator("td a")).to_have_text(["study/trial-00", "study/trial-53"])


def test_a_comparison_tells_each_curve_apart_and_outlasts_a_deleted_run(page, visit, store, copy_of_run):
    names = [copy_of_run(f"rival-{number}").name for number in range(10)]
    visit("compare", name=names)
    plot = figure(page, "val loss")
    expect(plot.locator(".curve")).to_have_count(40)
    looks = plot.locator(".curve").evaluate_all(LOOKS)
    assert len(set(looks)) == 40
    assert plot.locator("figcaption path").evaluate_all(LOOKS) == looks
    plot.get_by_role("button", name="rival-9 slow").click()
    expect(plot.locator(".curve")).to_have_count(39)

    shutil.rmtree(store / "rival-0")
    (store / "rival-1/run.json").write_text("{")
    page.reload()
    notes = [re.compile("There is no run 'rival-0'"), re.compile("rival-1/run.json is damaged")]
    expect(page.locator("p.warning")).to_have_text(notes)
    assert plot.locator(".curve").evaluate_all(LOOKS) == looks[4:]
    expect(page.get_by_text("They are the same.")).to_be_visible()


def test_an_address_that_names_nothing_gets_a_message(page, service, copy_of_run, tmp_path):
    report.write_report([str(copy_of_run("reported"))], str(tmp_path / "report.html"))
    messages = {
        "compare": "No runs are chosen",
        "run": "names no run",
        "run?name=gone": "There is no run 'gone'",
        "compare?name=lost&name=reported": "There is no run 'lost'",
        "constructor": "There is no such page",
        "runs?find=nothing&sort=x&offset=-1": "No run has that in its name",
    }
    for home in (f"{service.url}/", (tmp_path / "report.html").as_uri()):
        with watched_tab(page.context.browser) as tab:
            for address, text in messages.items():
                tab.goto(f"{home}#/{address}")
                expect(tab.locator("main")).to_contain_text(text)


def test_a_phone_breaks_no_number_and_scrolls_only_tables_sideways(page, visit, copy_of_run):
    names = [copy_of_run(f"phone-{letter * 90}").name for letter in "xy"]
    page.set_viewport_size(PHONE)
    for view, keys in ("runs", {"find": "phone"}), ("run", {"name": names[0]}), ("compare", {"name": names}):
        visit(view, **keys)
        expect(page.locator("h1")).to_contain_text({"runs": "Runs", "run": "phone"}.get(view, "Comparison"))
        expect(page.locator("td").first).to_be_visible()
        assert page.evaluate(BROKEN_CELLS) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_stop_works_or_says_that_it_cannot(page, visit, service, jobs, copy_of_run):
    run = copy_of_run("stoppable")
    change_record(run, lambda record: record.update(status="running"))
    jobs.put("job-1", run, "RUNNING")
    service.read("jobs")  # or the page might first get a list that is a second old
    with RunLock(StoragePath.at(run)):
        visit("run", name="stoppable")
        page.get_by_role("button", name="Stop").click()
        expect(message(page, "stoppable is told to save and end")).to_be_in_viewport()
        expect(page.get_by_role("button", name="Stopping…")).to_be_disabled()
        assert jobs.stops == ["job-1"]

        jobs.put("job-1", run, "STOPPED")  # and the lock is now that of a `raywake train`
        expect(page.get_by_text("Stop is not possible from here. The job job-1 has ended")).to_be_visible()
        expect(page.get_by_role("button", name="Stop")).to_have_count(0)
        assert (service.post("runs/stoppable/stop").status_code, jobs.stops) == (409, ["job-1"])


def test_resume_is_offered_only_where_it_can_work(page, visit, service, jobs, copy_of_run):
    foreign, broken = submitted(copy_of_run("foreign")), submitted(copy_of_run("broken"))
    change_record(foreign, lambda record: record["config"]["task"].update(name="tasks:Noisy"))
    for manifest in broken.glob("checkpoints/*/manifest.json"):
        manifest.write_text("{")
    copy_of_run("in-process")
    reasons = {"foreign": "not allowed here", "broken": "no sound checkpoint", "in-process": "workers.count"}
    for name, reason in reasons.items():
        offer = service.read(f"runs/{name}/actions")["resume"]
        assert (offer["possible"], reason in offer["reason"]) == (False, True), offer

    submitted(copy_of_run("resumable"))
    visit("run", name="resumable")
    expect(resume := page.get_by_role("button", name="Resume")).to_be_visible()
    held = []
    page.route("**/resume", lambda route: held.append(route))
    resume.click()
    expect(message(page, "Resuming resumable…")).to_be_in_viewport()
    while not held:
        page.evaluate("0")  # lets Playwright call its handlers
    jobs.is_down = True
    try:
        held[0].continue_()
        expect(
            message(page, "Cannot resume resumable. The service cannot use its cluster")
        ).to_be_in_viewport()
        expect(page.get_by_text("Resume is not possible from here. The service cannot")).to_be_visible()
        expect(resume).to_have_count(0)
    finally:
        jobs.is_down = False


def test_a_failed_job_is_told_only_until_the_run_has_gone_on(service, jobs, copy_of_run):
    run = copy_of_run("retried")
    for age, warnings in (-60, ["Its latest job, job-2, has failed. See its log."]), (3600, []):
        jobs.put("job-2", run, "FAILED", age)
        service.read("jobs")
        assert service.read("runs/retried")["warnings"] == warnings


def test_a_sweep_with_a_job_is_no_run_and_none_is_trained_in_its_folder(service, store, jobs, cli):
    folder = store / "has-trials"
    SweepRecord({"optim.lr": "choice(1,2)"}, "grid", {}, "val/ema/loss", "min").write(StoragePath.at(folder))
    jobs.put("tuning", folder, "SUCCEEDED")
    assert "tuning" in [job["id"] for job in service.read("jobs")]
    assert service.read("runs", contains="has-trials")["total"] == 0
    assert "has-trials is a sweep" in service.request("GET", "runs/has-trials").text
    order = {"config": "lm-tiny", "name": "has-trials"}
    assert "holds a sweep" in service.request("POST", "validate", json=order).text
    with pytest.raises(InputError, match="holds a sweep"):
        train(folder, "Regression")
    assert "It is a sweep" in cli("show", folder)[2]


def test_a_history_that_ends_early_and_an_unreadable_record_are_not_taken_for_facts(page, visit, copy_of_run):
    folder = copy_of_run("short")
    change_record(folder, lambda record: record.update(status="finished"))
    (history,) = folder.glob("metrics/*")
    header, first, *_ = history.read_text().splitlines(keepends=True)
    history.write_text(header + first)
    visit("run", name="short")
    expect(page.locator("p.warning")).to_contain_text("lacks the steps after 1")
    (folder / "run.json").write_text("{")
    expect(page.locator("h1")).to_contain_text("unreadable")
    expect(page.locator("main")).not_to_contain_text(re.compile("step 0|no checkpoint|There is none"))


def test_a_download_and_an_outage_are_told_in_view(page, visit, copy_of_run):
    run = copy_of_run("group/far down")
    page.set_viewport_size(PHONE)
    visit("run", name="group/far down")
    row, file = page.get_by_role("row", name=re.compile("^3 ")), "group-far down-3-base.safetensors"
    page.route("**/weights/*", lambda route: None)  # never answered
    row.get_by_role("button", name="base").click()
    expect(page.locator("header")).not_to_be_in_viewport()
    expect(message(page, f"Checking {file}")).to_be_in_viewport()
    page.get_by_role("button", name="Cancel").click()
    expect(message(page, file)).to_have_count(0)
    page.unroute("**/weights/*")
    with page.expect_download() as download:
        row.get_by_role("button", name="base").click()
    assert (
        download.value.path().read_bytes() == next(run.glob("checkpoints/*3/model.safetensors")).read_bytes()
    )

    outages = {
        "does not answer. The page is as of": lambda route: route.abort(),
        "answers with status 502": lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"),
    }
    for text, outage in outages.items():
        page.route("**/v1/**", outage)
        update(page)
        expect(message(page, text)).to_be_in_viewport()
        expect(row).to_be_in_viewport()
    page.unroute("**/v1/**")
    update(page)
    expect(page.locator(".message.bad")).to_have_count(0)


@pytest.mark.parametrize("kind", ["service", "report"])
def test_a_trial_shows_its_sweep_with_settings_and_scores(page, visit, store, copy_of_run, tmp_path, kind):
    folder, scores = store / f"sweep-{kind}", [("pruned", 0.9), ("finished", 0.7), ("finished", 0.8)]
    trials = [
        Trial(number, {"task.file": f"<b>{number}"}, status, [Validation(3, 6, score)], score)
        for number, (status, score) in enumerate([*scores, ("running", None)])
    ]
    for trial in trials[:3]:
        copy_of_run(f"{folder.name}/{trial.name}")
    record = SweepRecord({"task.file": "choice(a,b)"}, "grid", {}, "val/ema/accuracy", "max", trials)
    record.write(StoragePath.at(folder))
    if kind == "service":
        visit("run", name=f"{folder.name}/trial-000")
    else:
        report.write_report([str(folder)], str(tmp_path / "report.html"))
        page.goto((tmp_path / "report.html").as_uri() + "#/run?name=trial-000")
    rows = page.locator("section", has_text="Trials of this sweep").locator("tbody tr")
    expect(rows).to_have_count(4)
    assert [text.split() for text in rows.all_inner_texts()] == [
        ["trial-002", "best", "finished", "0.8", "3", "<b>2"],
        ["trial-001", "finished", "0.7", "3", "<b>1"],
        ["trial-000", "pruned", "0.9", "3", "<b>0"],
        ["trial-003", "stopped", "-", "3", "<b>3"],
    ]
    expect(rows.get_by_role("link")).to_have_text(["trial-002", "trial-001"])
    rows.get_by_role("link").first.click()
    expect(page.locator("h1")).to_contain_text("trial-002")
    page.get_by_role("link", name="Compare their curves").click()
    expect(figure(page, "Training loss").locator(".curve")).to_have_count(3)
