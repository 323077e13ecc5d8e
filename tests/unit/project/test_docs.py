"""The docs match the product. Run this file to rewrite the tables of docs/reference.md."""

import itertools
import re
from importlib import import_module
from pathlib import Path

import pytest

import elastic_mpi
from elastic_mpi.cli.verbs import VERBS
from elastic_mpi.config import values
from elastic_mpi.config.settings import DEFINITIONS, default_in_words, flag_of, opposite_of

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = ROOT / "docs" / "reference.md"
MARKER = "<!-- The rest is made from config/settings.py by tests/unit/project/test_docs.py. -->\n"

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@every_page
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), f"{path.name}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) - {path for path, _ in links(PAGES[0])} == set()


def test_the_manual_stays_short():
    assert len(PAGES[0].read_text().splitlines()) <= 90
    assert sum(len(page.read_text().split()) for page in PAGES) <= 17_000


def test_the_code_names_only_pages_that_exist():
    folders = ROOT / "elastic_mpi", ROOT / "scripts", ROOT / "tests"
    files = [*(ROOT / "scripts").iterdir(), *(f for each in folders for f in each.rglob("*.py"))]
    text = "".join(file.read_text() for file in files if file.is_file())
    assert {ROOT / name for name in re.findall(r"docs/\w+\.md", text)} <= set(PAGES)


def test_the_scripts_that_the_manual_names_exist():
    # The changelog also names those that are gone.
    text = "\n".join(page.read_text() for page in PAGES if page.name != "changelog.md")
    named = re.findall(r"\b(?:scripts|tests)/[\w/.-]*\w", text)
    assert [name for name in named if not (ROOT / name).exists()] == []


@every_page
def test_its_partitions_are_those_of_the_local_slurm(page):
    partitions = re.findall(r"PartitionName=(\w+)", (ROOT / "scripts" / "local-slurm").read_text())
    assert set(re.findall(r"--partition=(\w+)", page.read_text())) <= set(partitions)


def test_the_reference_has_every_public_name():
    names = set(elastic_mpi.__all__) - {"__version__"}
    assert names <= set(re.findall(r"`(\w+)", REFERENCE.read_text()))


def flags_of(verb):
    module, name = (VERBS[verb][0] if verb else "section:command").split(":")
    command = getattr(import_module(f"elastic_mpi.cli.{module}"), name)
    return {"--help", *(flag for p in command.params for flag in (*p.opts, *p.secondary_opts))}


@every_page
def test_commands_are_shown_with_flags_that_they_have(page):
    text = page.read_text().replace("\\\n", " ")
    for verb, rest in re.findall(rf"\belastic-mpi(?: ({'|'.join(VERBS)}))?( --[^\n`|&#;]*)", text):
        own = re.split(r" -- | \S+\.py\b", rest)[0]  # what follows is another program's
        assert set(re.findall(r" (--[a-z][a-z-]*)", own)) <= flags_of(verb), f"{verb}{rest}"


def row(name):
    definition = DEFINITIONS[name]
    if definition.kind is values.SWITCH:
        flag = f"`{flag_of(name)}`, `{opposite_of(name)}`"
    elif definition.kind is values.ADDRESS:
        flag = "`ADDRESS`, the only argument"
    else:
        flag = f"`{flag_of(name)} {definition.kind.metavar}`"
    cells = [flag, default_in_words(name) or "", definition.help]
    cells[1:] = [re.sub(r"--[a-z][a-z-]*", r"`\g<0>`", cell) for cell in cells[1:]]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"


def reference_page():
    text = REFERENCE.read_text().partition(MARKER)[0] + MARKER
    for group, names in itertools.groupby(DEFINITIONS, lambda name: DEFINITIONS[name].group):
        text += f"\n### {group}\n\n| Flag | Default | Meaning |\n|---|---|---|\n"
        text += "".join(map(row, names))
    return text


def test_the_tables_of_settings_are_their_definitions():
    assert REFERENCE.read_text() == reference_page(), f"run: python {__file__}"


if __name__ == "__main__":
    REFERENCE.write_text(reference_page())
