"""Extracting the commands, Python examples and links from the manual's pages."""

import re

from tests.commands import BUNDLES

REPOSITORY = BUNDLES.parent
PAGES = {
    path.relative_to(REPOSITORY).as_posix(): path.read_text("utf-8")
    for pattern in ("*.md", "docs/**/*.md", "bundles/*/docs/*.md")
    for path in sorted(REPOSITORY.glob(pattern))
}
_CODE_BLOCK = r"(?ms)^```(\w+)\n(.*?)^```"
_COMMAND_LINE = r"""(?:"[^"]*"|'[^']*'|[^\n])+"""  # a quoted argument may span lines
_INLINE_COMMAND = r"`((?:python|torchrun|pip|micromamba) [^`]+)`"


def list_examples(page):
    """Return the (language, source) of each shell command and Python block of `page`, in order."""
    examples = []
    for match in re.finditer(f"{_CODE_BLOCK}|{_INLINE_COMMAND}", PAGES[page]):
        language, source, inline_command = match.groups()
        if language == "python":
            examples.append((language, source))
        elif language == "bash":
            examples += [(language, line) for line in re.findall(_COMMAND_LINE, source.replace("\\\n", " "))]
        elif inline_command:
            examples.append(("bash", inline_command))
    return examples


def list_links(page):
    """Return the (path, anchor) of each relative link of `page`. `path` is absolute, and `anchor` may be empty."""
    path = REPOSITORY / page
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(_CODE_BLOCK, "", PAGES[page]))
    return [((path.parent / target).resolve() if target else path, anchor) for target, anchor in targets]


def list_anchors(path):
    """Return the anchors that GitHub generates for the headings of the Markdown file `path`."""
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(_CODE_BLOCK, "", path.read_text("utf-8")))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
