"""Every kind of page, in a real browser; and the event files, in TensorBoard's own reader."""

import html
import json
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from conftest import ROOT, tapeformer
from playwright.sync_api import sync_playwright
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator as PluginAccumulator
from tensorboard.plugins.text.text_plugin import process_event
from tensorboard.util.tensor_util import make_ndarray

MARKUP = "<img src=x onerror=alert(1)>&amp;"
TINY = ["model.layers=2", "model.width=16", "train.steps=30", "train.eval_every=10", "diagnostics.every=10"]


@pytest.fixture(scope="module")
def pages(text_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    config, settings = ROOT / "configs/quickstart.yaml", [f"data.path={text_file}", "data.tokenizer=byte", *TINY]
    (folder / f"{MARKUP}.txt").write_text(MARKUP * 40)
    mix = [f"data.path={json.dumps([str(text_file), f'{folder}/{MARKUP}.txt'])}", "data.weights=[2, 1]"]
    tapeformer("train", config, *settings, *mix, f"train.sample_prompts={MARKUP}", "--out", folder / MARKUP)
    diverging = [ROOT / "build/tapeformer", "train", config, *settings, "optimizer.lr=1e30", "--out", folder / "nan"]
    assert subprocess.run(diverging, capture_output=True).returncode == 3
    tapeformer("report", folder / MARKUP, folder / "nan", "--out", folder / "report.html")
    arms = {MARKUP: {}, "post": {"model.norm_placement": "post"}}
    sweep = {"base": str(config), "arms": arms, "grid": {"optimizer.lr": [1e-3, 1e-2, 1e30], "seed": [1, 2]}}
    (folder / "sweep.yaml").write_text(json.dumps(sweep))
    tapeformer("sweep", folder / "sweep.yaml", *settings, "--out", folder / "sweep")
    tapeformer("probe", ROOT / "configs/experiments/signal.yaml", "--seeds", 2, "--out", folder / "probe.html")
    tapeformer("probe", config, *settings, "--widths", "16,32", "--seeds", 1, "--out", folder / "widths.html")
    asking = [folder / MARKUP, "--prompt", MARKUP]
    tapeformer("inspect", *asking, "--against", MARKUP.upper(), "--out", folder / "inspect.html")
    (folder / "markup.txt").write_text(MARKUP * 5)
    tapeformer("neurons", *asking, "--text", folder / "markup.txt", "--out", folder / "neurons.html")
    tapeformer("layers", folder / MARKUP, "--tokens", 200, "--out", folder / "layers.html")
    return folder


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.mark.parametrize("width", [1280, 360])
@pytest.mark.parametrize(
    "name",
    [f"{name}report.html" for name in (f"{MARKUP}/", "nan/", "", "sweep/")]
    + [f"{name}.html" for name in ("probe", "widths", "inspect", "neurons", "layers")],
)
def test_page_loads_offline_and_fits(pages, browser, name, width):
    page = browser.new_page(viewport={"width": width, "height": 800})
    problems, requests = [], []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda problem: problems.append(problem))
    page.on("request", lambda request: requests.append(request.url))
    page.goto((pages / name).as_uri())
    assert problems == []
    assert len(requests) == 1
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("img").count() == 0
    if name not in ("nan/report.html", "probe.html", "widths.html"):
        assert MARKUP in page.inner_text("body")
    with page.expect_download() as download:
        page.locator("figure button").first.click()
    assert ElementTree.parse(download.value.path()).getroot().tag == "{http://www.w3.org/2000/svg}svg"


def test_tensorboard_reads_a_run_resumed_from_an_earlier_step(text_file, tmp_path):
    train = ["train", ROOT / "configs/quickstart.yaml", f"data.path={text_file}", *TINY, "train.log_every=1"]
    tapeformer(*train, "--out", tmp_path, "--stop-after", 17)
    (tmp_path / "last.ckpt").unlink()  # so that steps 11 to 17 run twice
    with next(tmp_path.glob("events.out.tfevents.*")).open("ab") as events:
        events.write(b"cut off")
    tapeformer(*train, "--out", tmp_path, "--resume")

    reader = EventAccumulator(str(tmp_path)).Reload()
    logged = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [event.step for event in reader.Scalars("loss")] == list(range(1, 31))
    assert [event.value for event in reader.Scalars("loss")] == pytest.approx([line["loss"] for line in logged])
    assert [event.step for event in reader.Scalars("val_loss")] == [10, 20, 30]
    assert [event.step for event in reader.Scalars("stream_rms/layer_2")] == [1, 10, 20, 30]


def test_tensorboard_shows_each_sample_once_and_as_plain_text(text_file, tmp_path):
    prompt = f"# *a*\n\n```\n{MARKUP}"
    settings = [f"data.path={text_file}", "data.weights=1", "data.tokenizer=byte", *TINY]
    train = ["train", ROOT / "configs/quickstart.yaml", *settings, f"train.sample_prompts={prompt}"]
    tapeformer(*train, "train.checkpoint_every=15", "--out", tmp_path, "--stop-after", 22)
    (tmp_path / "last.ckpt").unlink()  # so that step 20 is sampled twice
    tapeformer(*train, "--out", tmp_path, "--resume")

    reader = PluginAccumulator(str(tmp_path))
    reader.Reload()
    assert list(reader.PluginTagToContent("text")) == ["samples/1"]
    assert [event.step for event in reader.Tensors(f"val_loss/{text_file.name}")] == [10, 20, 30]
    events = reader.Tensors("samples/1")
    assert [event.step for event in events] == [10, 20, 30]
    for event in events:
        shown = process_event(0, event.step, make_ndarray(event.tensor_proto), enable_markdown=True)["text"]
        inside = shown.removeprefix("<pre><code>").removesuffix("</code></pre>")
        assert "<" not in inside and html.unescape(inside).startswith(prompt + " → ")
