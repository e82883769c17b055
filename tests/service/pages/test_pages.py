"""The pages and the report, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect

from browsing import figure
from harness import train
from serving import TOKEN, serving

MARKUP = "<img src=x onerror=alert(1)>"
PLAIN = "ema.posthoc=true", "eval.every=1"
ODD_NAME = f"{MARKUP} #?&%é"


@pytest.fixture
def store(tmp_path):
    train(tmp_path / "store" / ODD_NAME, "Regression", f"task.file={MARKUP}", "optim.lr=0.02", "task.test=5")
    (logs := tmp_path / "store" / ODD_NAME / "logs").mkdir(exist_ok=True)
    (logs / "99991231.log").write_text(f"</script><!--{MARKUP}\n")
    train(tmp_path / "store/plain", "Regression", *PLAIN, stop_at=6)
    return tmp_path / "store"


def look_at_the_odd_run_and_compare(page):
    page.get_by_role("link", name=ODD_NAME).click()
    expect(page.locator("h1")).to_contain_text(f"{ODD_NAME} finished")
    expect(page.locator("pre").first).to_have_text(f"</script><!--{MARKUP}\n")
    expect(figure(page, "val loss").locator(".curve")).to_have_count(2)
    for title in ("Learning rate", "Samples a second", "Share of time waiting for data"):
        expect(figure(page, title).locator("circle")).to_have_count(6)
    expect(page.get_by_text("Test, with the checkpoint of step")).to_be_visible()
    page.get_by_role("link", name="Raywake").click()
    for name in (ODD_NAME, "plain"):
        page.get_by_label(f"Compare {name}").check()
    page.get_by_role("button", name="Compare").click()
    expect(figure(page, "val loss").locator(".curve")).to_have_count(4)
    expect(page.get_by_role("row", name="optim.lr 0.02 0.01")).to_be_visible()
    expect(page.get_by_role("cell", name=f'"{MARKUP}"')).to_be_visible()
    assert page.locator("img").count() == 0


def test_the_services_pages_ask_for_the_token_and_follow_a_run(page, store, cli):
    with serving(store) as service:
        page.goto(service.url)
        for token, then in ("wrong", "That token is refused."), (TOKEN, "2 in all"):
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
            expect(page.get_by_text(then)).to_be_visible()
        look_at_the_odd_run_and_compare(page)

        page.get_by_role("link", name="plain").click()
        expect(page.locator("h1")).to_contain_text("plain stopped")
        run = train(store / "plain", "Regression", *PLAIN)
        assert cli("eval", run.path, "--sigma-rel", "0.05,0.1,0.2")[0] == 0
        expect(figure(page, "val loss, by sigma_rel").locator("circle")).to_have_count(3)
        expect(page.locator("h1")).to_contain_text("plain finished")
        expect(figure(page, "Training loss").locator("line.restart")).to_have_count(1)
        best = page.get_by_role("row", name=f"{run.best_step} best")
        with page.expect_download() as download:
            best.get_by_role("button", name="EMA").click()
        assert download.value.path().read_bytes() == run.checkpoint().folder.read("model-EMA.safetensors")

        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()
        assert "plain" not in page.locator("body").inner_text() + page.title()
        page.reload()
        expect(page.get_by_label("Token")).to_be_visible()


def test_a_report_is_the_same_in_one_file(page, store, tmp_path, cli):
    status, out, _ = cli(
        "report", store / ODD_NAME, store / "plain", "-o", report := tmp_path / "report.html"
    )
    assert (status, out) == (0, f"{report}\n")
    assert cli("report", store / "plain", "-o", store / "plain/run.json")[0] == 2
    shutil.rmtree(store)
    page.goto(report.as_uri())
    look_at_the_odd_run_and_compare(page)
