"""The manual's links lead to a file, and to a heading where they name one."""

import re


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


def test_every_link_and_anchor_resolves(root):
    pages = [root / "README.md", *root.glob("docs/**/*.md")]
    assert [(page.name, link) for page in pages for link in broken_links(page)] == []


def test_control_a_missing_file_or_heading_is_found(tmp_path):
    (page := tmp_path / "a.md").write_text("# Why, `then`?\n[a](#why-then) [b](a.md#how) [c](b.md)")
    assert list(broken_links(page)) == ["a.md#how", "b.md"]
