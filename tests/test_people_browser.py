"""The labelling page in headless Chromium, with a simulated labeller at the keyboard."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from prm.data.formats import read_samples
from prm.data.jsonl import read_rows, write_rows

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
PRM = Path(sys.executable).with_name("prm")
PRM800K = Path(__file__).parents[2] / "shared" / "data" / "prm800k"
KEYS = {1: "1", 0: "0", -1: "-"}
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")


@pytest.fixture
def page():
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=flags)
        page, errors = browser.new_page(viewport={"width": 1280, "height": 800}), []
        page.on("pageerror", lambda error: errors.append(error))
        expect.set_options(timeout=30_000)
        yield page
        browser.close()
    assert not errors


@pytest.fixture
def serve(tmp_path):
    """Runs `prm label` on samples.jsonl, always on the same port. Gives its process and link."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    servers = []

    def serve(*flags):
        command = [PRM, "label", "samples.jsonl", "--by=people", f"--port={port}", *flags]
        command += ["--export=raw.jsonl", "-o", "rated.jsonl"]
        # Tests that were started in the background would pass on their deafness to Ctrl-C.
        inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
        server = subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
        signal.signal(signal.SIGINT, inherited)
        servers.append(server)
        said = ""
        for line in server.stderr:
            said += line
            if link := re.search(r"http://\S+", line):
                return server, link[0]
        pytest.fail(said)

    yield serve
    for server in servers:
        server.kill()
        server.communicate()


def press(page, key):
    """Presses a key, and waits until the page says that its move is saved."""
    page.keyboard.press(key)
    page.wait_for_selector("#saved:text-is('Saved')")


def rate(page, ratings):
    for rating in ratings:
        if rating is not None:
            press(page, KEYS[rating])


def screenshot(page, name):
    if directory := os.environ.get("PRM_SCREENSHOTS"):
        page.screenshot(path=Path(directory) / f"{name}.png")


@pytest.mark.skipif(not PRM800K.exists(), reason="needs the PRM800K examples")
def test_from_screening_through_a_kill_to_a_trained_prm(page, serve, tmp_path, tiny_model):
    def solutions(path):
        rows = read_samples(path, keep_filtered=True)
        return [row for row in rows if not row.get("alternative")]

    write_rows(list(read_rows(PRM800K / "phase2_examples.jsonl"))[:4], tmp_path / "gold.jsonl")
    real = [
        {name: row[name] for name in ("problem", "steps", "ground_truth_answer", "ratings")}
        for row in solutions(PRM800K / "phase1_test.jsonl")
        if 4 <= len(row["steps"]) <= 9 and set(row["ratings"]) <= {0, 1}
    ]
    first, second = [row for row in real if r"$\frac" in "".join(row["steps"])][:2]
    second["ratings"] = [1, -1] + [None] * (len(second["steps"]) - 2)
    write_rows([row | {"ratings": None} for row in (first, second)], tmp_path / "samples.jsonl")
    server, link = serve("--gold=gold.jsonl")
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(link)

    for number, question in enumerate(solutions(tmp_path / "gold.jsonl"), 1):
        expect(page.locator("#progress")).to_have_text(f"Screening question {number} of 4")
        rate(page, question["ratings"] if number < 4 else [-1])  # Three of four is the pass mark.
        screenshot(page, f"screening-{number}")
        press(page, "Enter")

    expect(page.locator("#progress")).to_have_text("0 submitted")
    above, below = page.locator("#steps mfrac").first.locator("> *").all()
    assert above.bounding_box()["y"] < below.bounding_box()["y"]
    assert r"\frac" not in page.inner_text("#steps")
    rate(page, first["ratings"][:2])
    screenshot(page, "solution")

    server.kill()
    server.wait()
    page.keyboard.press(KEYS[first["ratings"][2]])
    expect(page.locator("#saved")).to_contain_text("Not saved yet")
    expect(page.locator(".card:not([data-rating=''])")).to_have_count(2)
    server, same_link = serve("--gold=gold.jsonl")
    assert same_link == link
    expect(page.locator("#saved")).to_have_text("Saved")
    page.reload()
    expect(page.locator(".card:not([data-rating=''])")).to_have_count(3)

    rate(page, first["ratings"][3:])
    press(page, "Enter")
    rate(page, second["ratings"])
    press(page, "Enter")
    expect(page.locator("#notice")).to_contain_text("Everything is labelled")
    assert server.wait(30) == 0
    assert "3/4 (75%)" in server.stderr.read()
    assert {url.split("/")[2] for url in requested} == {link.split("/")[2]}
    for name in "rated.jsonl", "raw.jsonl":
        rows = [(row["steps"], row["ratings"]) for row in read_samples(tmp_path / name)]
        assert rows == [(row["steps"], row["ratings"]) for row in (first, second)]

    train = [PRM, "train", "prm", "raw.jsonl", "--model", tiny_model, "-o", "trained"]
    subprocess.run([*train, "--config.max_steps=2"], cwd=tmp_path, check=True)
    assert any((tmp_path / "trained").iterdir())


def test_markup_stays_text_and_ctrl_c_exports(page, serve, tmp_path):
    script = "<script>document.title = 'ran'</script>"
    image = "<img src=x onerror=\"document.title = 'ran'\">"
    sample = {"problem": image, "steps": [script, rf"$\text{{{script}}}$", "Last."]}
    write_rows([sample | {"ground_truth_answer": script}], tmp_path / "samples.jsonl")
    (tmp_path / "guide.txt").write_text("Be <b>strict</b>.")
    server, link = serve("--instructions=guide.txt")
    page.goto(link)

    expect(page.locator("#problem")).to_have_text(image)
    expect(page.locator("#answer")).to_have_text(script)
    expect(page.locator(".current")).to_have_text(script)
    expect(page.locator("#steps math")).to_have_text(script)
    expect(page.locator("#instructions")).to_have_text("Be <b>strict</b>.")
    assert page.locator("main script, main img").count() == 0
    page.keyboard.press("s")
    expect(page.locator("#steps")).to_contain_text(sample["steps"][1])
    page.keyboard.type("jlukfl")  # Typed ahead of the server's answers.
    expect(page.locator("#outcome")).to_contain_text("first wrong step")
    expect(page.locator(".flagged[data-rating='-1']")).to_contain_text("Last.")
    assert page.title() == "Rate the steps"

    server.send_signal(signal.SIGINT)
    assert "Traceback" not in server.communicate(timeout=30)[1]
    assert [row["ratings"] for row in read_samples(tmp_path / "raw.jsonl")] == [[1, 0, -1]]


def test_phase_1_from_the_keyboard(page, serve, tmp_path):
    problem = {"problem": r"Solve $\sqrt{x + 2} = 3$.", "ground_truth_answer": "7"}
    paths = [["Square it: $x + 2 = 6$."], ["Square it: $x + 2 = 9$.", "So $x = 11$."]]
    paths.append([paths[1][0], "Now we need $x$."])
    write_rows([problem | {"steps": steps} for steps in paths], tmp_path / "samples.jsonl")
    server, link = serve("--phase=1")
    page.goto(link)
    expect(page.locator(".card")).to_have_count(2)

    rate(page, [-1, 1, -1, 0])
    page.keyboard.type("Subtracting 2 gives $x = 9 - 2$.")  # No key is a shortcut here.
    screenshot(page, "phase-1")
    press(page, "Control+Enter")
    page.keyboard.press("Escape")
    press(page, "u")
    expect(page.locator("#draft")).to_have_value("Subtracting 2 gives $x = 9 - 2$.")
    page.keyboard.press("Tab")
    page.keyboard.type("7")
    press(page, "Control+Enter")
    press(page, "Enter")

    assert server.wait(30) == 0
    last = json.loads((tmp_path / "raw.jsonl").read_text())["label"]["steps"][-1]
    assert last["human_completion"]["text"] == "Subtracting 2 gives $x = 9 - 2$.\n\n# Answer\n\n7"
