"""MkDocs hooks that add the files outside docs/ to the site, and keep the links to them working."""

import inspect
import pkgutil
import posixpath
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File
from pygments.formatters import HtmlFormatter

ROOT = Path(__file__).resolve().parent.parent
# Each file outside docs/, with its page on the site.
PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}
PAGES |= {f"examples/{script.name}": f"examples/{script.stem}.md" for script in ROOT.glob("examples/*.py")}
SOURCES = {page: source for source, page in PAGES.items()}


def on_files(files, config):
    for source, page in PAGES.items():
        text = (ROOT / source).read_text(encoding="utf-8")
        text = f"# {source}\n\n```python\n{text}```\n" if source.endswith(".py") else text
        files.append(File.generated(config, page, content=text))
    colours = HtmlFormatter().get_style_defs(".highlight")
    files.append(File.generated(config, "pygments.css", content=colours))
    return files


def on_page_markdown(markdown, page, config, files):
    """Links are written for the repository. Point those that enter or leave docs/ at the site's pages."""
    here = page.file.src_uri
    folder = posixpath.dirname(SOURCES.get(here, f"docs/{here}"))

    def relink(match):
        source = posixpath.normpath(posixpath.join(folder, match[0]))
        if source not in PAGES and not source.startswith("docs/"):
            return match[0]
        return posixpath.relpath(
            PAGES.get(source, source.removeprefix("docs/")), posixpath.dirname(here) or "."
        )

    markdown = markdown.replace("```python notest\n", "```python\n")  # a mark for the tests alone
    return re.sub(r"(?<=\]\()[\w./-]+\.\w+(?=[)#])", relink, markdown)


class SharedText(griffe.Extension):
    """Takes a docstring from the imported object if `with_shared_text` fills it in at run time."""

    def on_instance(self, *, obj, **_):
        if any(each.callable_path.endswith(".with_shared_text") for each in getattr(obj, "decorators", ())):
            obj.docstring.value = inspect.getdoc(pkgutil.resolve_name(obj.path))
