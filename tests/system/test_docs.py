"""The manual: its code runs, and its signatures and links are true. The GPU's tests run the code on that page."""

import ast
import inspect
import re

import pytest
from support import ROOT, blocks_in, run_python

import numkern as nk
from numkern.dispatch.registry import OPS

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


def public(name):
    module = nk if name in nk.__all__ else nk.linalg
    assert name in module.__all__
    return getattr(module, name)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_in(page, "python") and page != "docs/gpu.md"])
def test_code_runs(page):
    if page == "docs/onnx.md":
        pytest.importorskip("torch")
    run_python("\n".join(blocks_in(page, "python")))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_in(page, "text")])
def test_signatures_are_the_real_ones(page):
    text = re.sub(r"#.*|<.*?>,?", "", "\n".join(blocks_in(page, "text")))
    for name, arguments in re.findall(r"^(\w+) ?\((.*?)\) *$", text, re.MULTILINE | re.DOTALL):
        real = inspect.signature(public(name)).parameters
        for parameter, default in re.findall(r"(\w+)(?:=(\(\)|[^,\s]+))?", arguments):
            assert parameter in real, f"{name} has no {parameter}"
            assert not default or real[parameter].default == ast.literal_eval(default), f"{name}'s {parameter}"


def test_every_op_is_exported_and_documented():
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    signatures = re.findall(r"^([\w, ]+?) ?\(", "\n".join(blocks_in("docs/reference.md", "text")), re.MULTILINE)
    elsewhere = re.findall(r"`(\w+)`", re.search(r"## On other pages(.*?)\n## ", reference, re.DOTALL)[1])
    documented = {*", ".join(signatures).split(", "), *elsewhere}
    assert set(OPS) <= documented and all(public(name).__doc__ for name in OPS)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", (ROOT / page).read_text("utf-8")):
        target = (ROOT / page).parent / file if file else ROOT / page
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8", "ignore"), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
    assert page == "README.md" or f"({page})" in (ROOT / "README.md").read_text("utf-8")
