import inspect
import re
import runpy

import tapeformer
from conftest import ROOT

PAGES = runpy.run_path(ROOT / "docs/api/write.py")["pages"]


def test_the_api_reference_is_current():
    for path, text in PAGES().items():
        assert path.read_text() == text, "run: .env/bin/python docs/api/write.py"


def test_it_has_every_public_name_of_the_imported_package():
    page = (ROOT / "docs/api/python.md").read_text()
    for prefix, module in (("tapeformer", tapeformer), ("nn", tapeformer.nn), ("ops", tapeformer.ops)):
        for name in module.__all__:
            if callable(getattr(module, name)):
                assert f"### {prefix}.{name}\n" in page
    for name, _ in inspect.getmembers(tapeformer.Model):
        assert name.startswith("_") or re.search(rf"^Model\.{name}\b", page, re.M)
