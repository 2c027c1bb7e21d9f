"""Whatever a page points to exists, and the manual mentions whatever is public."""

import functools
import re
import shlex

import pytest

import cubind as cb
from tests.manual.pages import INTERNALS, PAGES, ROOT, SKILL_PAGES, blocks, prose
from tests.promises import interface_listing

MANUAL = "\n".join(page.read_text() for page in PAGES)
SOURCE_SUFFIXES = (".cpp", ".cu", ".cuh", ".h", ".py")
each_page = pytest.mark.parametrize("page", PAGES + SKILL_PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    found = re.findall(r"\]\((?!http)([^)#\s]*)(?:#([^)\s]*))?\)", prose(page))
    return [((page.parent / path).resolve() if path else page.resolve(), anchor) for path, anchor in found]


@each_page
def test_links_and_anchors_lead_somewhere(page):
    assert [(to, at) for to, at in links(page) if not to.exists() or (at and at not in anchors(to))] == []


def test_every_page_can_be_reached_from_the_readme():
    seen, unread = set(), {(ROOT / "README.md").resolve()}
    while unread:
        seen.add(page := unread.pop())
        unread |= {to for to, _ in links(page) if to.suffix == ".md"} - seen
    assert seen == {page.resolve() for page in [*PAGES, *SKILL_PAGES, ROOT / "CHANGELOG.md"]}


@each_page
def test_names_exist(page):
    names = set(re.findall(r"\bcb\.(\w+(?:\.\w+)*)", prose(page)))
    find = functools.partial(functools.reduce, lambda owner, name: getattr(owner, name, None))
    assert [name for name in names if find(name.split("."), cb) is None] == []
    variables = set(re.findall(r"\bCUBIND_(?!TEST_)[A-Z_]+\b", page.read_text()))
    assert variables - {*interface_listing.variables(), *build_variables(), "CUBIND_EMULATED"} == set()


@functools.cache
def build_variables():
    files = [ROOT / "CMakeLists.txt", ROOT / "Makefile", *ROOT.glob("cmake/*.cmake")]
    return {name for file in files for name in re.findall(r"\bCUBIND_[A-Z_]+\b", file.read_text())}


@each_page
def test_commands_have_the_flags_that_they_are_given(page):
    lines = [line for block in blocks(page, "", "sh") for line in block.code.splitlines()]
    lines += re.findall(r"`(cubind [^`]*)`", prose(page))
    flags = interface_listing.flags()
    for words in (shlex.split(line, comments=True) for line in lines if line.startswith("cubind ")):
        command = next((name for count in (3, 2) if (name := " ".join(words[:count])) in flags), "cubind")
        assert command != "cubind" or words[1].startswith("-"), words
        if command == "cubind cache fill":  # What follows the program is the program's.
            words = words[: next((at for at, word in enumerate(words) if word.endswith(".py")), None)]
        given = {word.partition("=")[0] for word in words if re.match(r"--?[a-zA-Z]", word)}
        assert given <= {*flags[command], "--help"}, words


def test_the_manual_mentions_every_public_name():
    names = [name for module in interface_listing.modules() for name in module.__all__]
    names += [knob for knobs in interface_listing.knobs().values() for knob in knobs]
    names += [command for command in interface_listing.flags() if command.count(" ") == 1]
    names += interface_listing.variables()
    assert [name for name in names if not re.search(rf"(?<![\w-]){name}\b", MANUAL)] == []


def test_the_reference_has_every_public_function_and_class():
    modules = interface_listing.modules()
    public = [f"{each.__name__}.{name}" for each in modules for name in each.__all__ if callable(getattr(each, name))]
    assert sorted(re.findall(r"^::: (.*)", MANUAL, re.MULTILINE)) == sorted(public)


def test_only_the_internals_name_a_private_path():
    texts = {page.name: page.read_text() for page in {*PAGES, *SKILL_PAGES} - set(INTERNALS)}
    assert [name for name, text in texts.items() if re.search(r"\b(cb|cubind)[./]_[a-z]|[\"`]_[a-z]+/", text)] == []


def test_the_pages_that_sources_name_exist():
    folders = ["docker", "examples", "python", "src", "tests"]
    files = [file for name in folders for file in (ROOT / name).rglob("*") if file.suffix in SOURCE_SUFFIXES]
    files = [file for file in files if not file.is_relative_to(ROOT / "python/cubind/include")]
    named = {page for file in files for page in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text(errors="replace"))}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


def test_the_paths_in_the_internals_exist():
    roots = [top / name for top in (ROOT, ROOT / "examples/library_op") for name in ("", "src/cubind", "python/cubind")]
    paths = {path for page in INTERNALS for path in re.findall(r"`([\w./]+/(?:[\w.]+\.\w+)?)`", prose(page))}
    assert paths and sorted(path for path in paths if not any((root / path).exists() for root in roots)) == []
