"""The manual names only what exists."""

import ast
import re

import pytest

import jaxpt
from jaxpt import cli
from jaxpt.config import flatten
from jaxpt.evaluation.registry import task_options
from jaxpt.presets import preset_files
from jaxpt.studies.table import table_files
from tests import runs
from tests.docs import manual

pytestmark = pytest.mark.parametrize("page", manual.PAGES)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", manual.prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere(page):
    text = re.sub(r"`[^`\n]*`", "", manual.prose(page))
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", text):
        name, _, anchor = link.partition("#")
        target = ((runs.ROOT / page).parent / name).resolve() if name else runs.ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target.relative_to(runs.ROOT).as_posix()), link


def test_the_readme_leads_to_it(page):
    assert page == "README.md" or f"]({page})" in manual.PAGES["README.md"]


def test_python_parses_and_uses_public_names(page):
    for code in manual.blocks(page, "python"):
        ast.parse(code)
    named = re.findall(r"(?<!python -m )\bjaxpt\.(\w+)", manual.PAGES[page])
    assert set(named) <= {*jaxpt.__all__, "__all__"}


def test_commands_have_their_flags_and_keys(page, monkeypatch):
    monkeypatch.chdir(runs.ROOT)
    for arguments in manual.commands(page):
        args = cli.parse(manual.redirected(arguments)[0])
        if args.command in ("train", "plan"):
            jaxpt.load_config(args.config, args.extra)
        elif args.command == "sweep":
            known = flatten(jaxpt.load_config(args.config.replace("TASK", "rte")))
            assert {key.partition("=")[0] for key in args.extra} <= known.keys(), arguments
        elif args.command == "eval" and not args.task.endswith(".py"):
            flags = {flag[2:].replace("-", "_") for flag in args.extra if flag.startswith("--")}
            assert flags <= task_options(args.task).keys(), arguments
        elif args.command == "table" and not args.name.endswith(".py"):
            assert args.name in table_files()


@pytest.fixture(scope="module")
def every_key():
    return {key for name in preset_files() for key in flatten(jaxpt.load_config(name))}


def test_config_keys_exist(page, every_key):
    sections = "|".join({key.partition(".")[0] for key in every_key if "." in key})
    named = re.findall(rf"[` ]((?:{sections})\.[a-z_0-9]+)[`= ]", manual.PAGES[page])
    files = (".json", ".jsonl", ".bin", ".txt", ".py", ".conll", ".csv", ".safetensors", ".en")
    attributes = {"model.words", "model.vectors", "tokenizer.model"}  # of WordVectors, and a file
    added = set(re.findall(r"config\.([\w.]+) = ", manual.PAGES[page]))  # by the page's own code
    assert {key for key in named if not key.endswith(files)} <= every_key | attributes | added
