"""`nanhound report` on real runs, as a browser shows it."""

import html.parser
import shutil
import subprocess
import sys

import pytest
from support import ROOT, command, run_script


class Page(html.parser.HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.text = set(), ""
        assert command("report", "-o", folder / "report.html", folder / "out").returncode == 0
        browser = shutil.which("chromium") or pytest.skip("chromium is not installed")
        flags = ["--headless", "--no-sandbox", "--disable-background-networking", f"--user-data-dir={folder}/profile"]
        shown = [browser, *flags, "--dump-dom", folder / "report.html"]
        self.feed(subprocess.run(shown, capture_output=True, text=True, timeout=120, check=True).stdout)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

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
