"""The manual's examples run, its links resolve, and its reference is complete."""

import inspect
import re
from pathlib import Path

import griffe
import pytest

import stm
from tests.pages import run_examples

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
PARAMETER_SECTIONS = (
    griffe.DocstringSectionParameters,
    griffe.DocstringSectionOtherParameters,
    griffe.DocstringSectionAttributes,
)
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def read_page(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if re.search("```(python|console)", read_page(page))],
    ids=lambda p: p.name,
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("_WARM_START_FIT_STEPS", "_WARM_START_TUNING_STEPS"):  # the defaults take minutes
        monkeypatch.setattr(f"stm.training.stages.{name}", 1)
    run_examples(page)


@parametrize_pages
def test_links_resolve_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_page(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_page(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings], anchor


def test_images_total_less_than_one_megabyte():
    assert sum(path.stat().st_size for path in (ROOT / "docs" / "images").iterdir()) < 1e6


def iterate_public_callables(module=stm):
    """Yield the dotted name and the object of each public function and class."""
    names = getattr(module, "__all__", None) if module is not stm else dir(stm)
    defined_names = [
        name for name, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__
    ]
    for name in names or [name for name in defined_names if name[0] != "_"]:
        if inspect.ismodule(member := getattr(module, name)):
            yield from iterate_public_callables(member)
        elif callable(member):
            yield f"{module.__name__}.{name}", member


PUBLIC_CALLABLES = dict(iterate_public_callables())


def test_dir_lists_only_public_names():
    modules = ["images", "metrics", "operators", "optim", "restoration", "sklearn"]
    assert stm.training and dir(stm) == sorted([*stm.__all__, *modules])


def test_reference_lists_every_public_name():
    pages = "".join(map(read_page, (ROOT / "docs" / "reference").iterdir()))
    listed = set(re.findall(r"^::: (\S+)", pages, re.MULTILINE))
    assert [name for name in PUBLIC_CALLABLES if not {name, name.rpartition(".")[0]} & listed] == []


def list_undocumented_parameters(function):
    """Return the parameters without a description in an Args, Keyword Args or Attributes section."""
    sections = griffe.Docstring(function.__doc__).parse("google", warnings=False)
    entries = [
        entry for section in sections if isinstance(section, PARAMETER_SECTIONS) for entry in section.value
    ]
    documented = {entry.name.lstrip("*") for entry in entries if entry.description}
    return [name for name in inspect.signature(function).parameters if name not in documented]


def test_parameter_mentioned_only_in_prose_is_undocumented():
    def scale(x, factor, offset, **options):
        """Return `x` times `factor` plus `offset`.

        Args:
            x: The tensor that is multiplied by `factor`.
            offset:
            **options: Unused.
        """

    assert list_undocumented_parameters(scale) == ["factor", "offset"]


@pytest.mark.parametrize("name", PUBLIC_CALLABLES)
def test_public_docstring_documents_every_parameter(name):
    assert PUBLIC_CALLABLES[name].__doc__
    assert list_undocumented_parameters(PUBLIC_CALLABLES[name]) == []
