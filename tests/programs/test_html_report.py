"""`nanhound report` on real runs, as a browser shows it."""

import html.parser
import shutil
import subprocess
import sys
import textwrap

import nanhound
import pytest
import torch
import trainings
from support import ROOT, command, run_script


def browse(folder, *arguments):
    browser = shutil.which("chromium") or pytest.skip("chromium is not installed")
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", f"--user-data-dir={folder}/profile"]
    return subprocess.run([browser, *flags, *arguments], capture_output=True, text=True, timeout=120, check=True).stdout


def picture(folder, anchor):
    browse(folder, "--window-size=900,2000", f"--screenshot={folder}/page.png", f"file://{folder}/report.html{anchor}")
    return (folder / "page.png").read_bytes()


class Page(html.parser.HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.figures, self.links, self.ids, self.text = set(), set(), set(), set(), ""
        assert command("report", "-o", folder / "report.html", folder / "out").returncode == 0
        self.feed(browse(folder, "--dump-dom", folder / "report.html"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        for name, value in attrs:
            {"aria-label": self.figures, "href": self.links, "id": self.ids}.get(name, set()).add(value.lstrip("#"))

    def handle_data(self, data):
        self.text += data


def test_source_text_stays_text(tmp_path):
    markup = "<script>document.title = 'ran'</script><img src=x>"
    source = (ROOT / "examples/overflow.py").read_text().replace("self.up(x)\n", f"self.up(x)  # {markup}\n")
    assert run_script(tmp_path, source)[0].returncode == 3
    assert command("replay", tmp_path / "out").returncode == 0
    page = Page(tmp_path)
    assert markup in page.text
    assert "svg" in page.tags
    assert not page.tags & {"script", "img"}


def test_a_healthy_run_lists_the_least_headroom_without_scaled_gradients(tmp_path):
    command("run", "-o", tmp_path / "out", "--max-steps", 6, "--", sys.executable, ROOT / "examples/overflow.py")
    page = Page(tmp_path)
    assert "aten::addmm" in page.text
    assert "backward" not in page.text


def test_an_instability_has_its_loss_marked_and_a_map_of_modules(tmp_path):
    torch.manual_seed(0)
    with nanhound.watch(tmp_path / "out") as result:
        trainings.attention_saturates("cpu")
    page = Page(tmp_path)
    assert {"the loss", "the gradient norm", "the learning rate", "Modules by step"} <= page.figures
    assert page.text.count(f"step {result.findings[0].step}") >= 5  # The title, the heading and three charts.
    assert "mixer · attention_logit" in page.text


def test_each_dot_of_a_comparison_opens_its_line(tmp_path):
    source = """
        import torch
        weight = torch.ones(64, requires_grad=True)
        position = torch.arange(2000.0, 2064.0).bfloat16()
        (position.float().cos() * weight).sum().backward()  # <b>late</b>
        torch.optim.SGD([weight]).step()
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(source))
    assert (
        command("compare", "--step", 0, "-o", tmp_path / "out", "--", sys.executable, tmp_path / "script.py").returncode
        == 1
    )
    page = Page(tmp_path)
    assert "Error by op" in page.figures
    assert "backward" in page.text
    assert page.links and page.links <= page.ids
    assert "# <b>late</b>" in page.text
    closed = picture(tmp_path, "")
    assert picture(tmp_path, "#nowhere") == closed != picture(tmp_path, f"#{min(page.links)}")
