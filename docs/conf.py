"""Builds the manual as a site, with the README as its first page. In the checkout, with the `docs` extra:

sphinx-build -W -c docs . site
"""

import os
import re
import shutil
from pathlib import Path

project, root_doc = "neuroevo", "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/*.ipynb"]
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors, smartquotes = 4, False  # two hyphens start a flag, and are no dash

html_theme, html_title = "furo", "neuroevo"
html_show_copyright = html_copy_source = False
html_static_path, html_css_files = ["site.css"], ["site.css"]

default_role = "literal"  # docstrings set code in single backticks
autodoc_member_order, autodoc_typehints, autoclass_content = "bysource", "none", "both"
autodoc_default_options = {"members": True, "exclude-members": "set_score_request"}  # scikit-learn adds that
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

# The tutorial runs in a folder of its own, and any error in it fails the build.
nb_execution_in_temp = nb_execution_raise_on_error = nb_merge_streams = True
nb_execution_timeout = 600
os.environ["TQDM_DELAY"] = "600"  # the page would show each state of a progress bar as a line of its own


def list_pages(app, name, source):
    """The README's table is the one list of pages. A page that it lacks gives a warning, and so fails the build."""
    if name == root_doc:
        table = source[0].partition("\n## Manual\n")[2]
        pages = dict.fromkeys(re.findall(r"\]\(([\w/]+)\.(?:md|ipynb)\)", table))
        source[0] = source[0].replace("\n## ", "\n```{toctree}\n:hidden:\n" + "\n".join(pages) + "\n```\n\n## ", 1)


def copy_first_page(app, error):
    if error is None and app.builder.name == "html":
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app):
    app.connect("source-read", list_pages)
    app.connect("build-finished", copy_first_page)
