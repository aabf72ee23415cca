"""The manual's pages, and the code in them."""

import re
import shlex

from tests import runs

PAGES = {
    path.relative_to(runs.ROOT).as_posix(): path.read_text()
    for pattern in ("README.md", "docs/*.md", "launch/README.md")
    for path in sorted(runs.ROOT.glob(pattern))
}
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    return [code for kind, code in _BLOCK.findall(PAGES[page]) if kind == language]


def prose(page):
    return _BLOCK.sub("", PAGES[page])


def commands(page):
    """The arguments of each `jaxpt` command in the page's blocks, with any redirections."""
    code = "".join(blocks(page, "sh") + blocks(page, ""))
    lines = (line.removeprefix("$ ") for line in code.replace("\\\n", " ").splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("jaxpt ")]


def redirected(arguments):
    """The arguments proper, and the file for each of < and >."""
    found = {sign: arguments[arguments.index(sign) + 1] for sign in "<>" if sign in arguments}
    return arguments[: min(map(arguments.index, found), default=None)], found
