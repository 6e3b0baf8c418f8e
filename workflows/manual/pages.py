"""Extract and run the code in the manual's pages."""

import re
import subprocess
import sys
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).resolve().parents[2] / "docs"
EXECUTABLE_PAGES = [DOCS_DIRECTORY / "concepts.md", *sorted(DOCS_DIRECTORY.glob("tutorials/*.md"))]
NOTEBOOKS = sorted(DOCS_DIRECTORY.parent.glob("notebooks/*.ipynb"))


def list_code_blocks(page: Path, language: str) -> list[str]:
    """Return the fenced code blocks of a Markdown file that are marked with `language`."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_page(page: Path, output_directory: Path) -> str:
    """Run the Python blocks of `page` as one script in `output_directory`, and return its standard output."""
    script = output_directory / "page.py"
    script.write_text("\n".join(list_code_blocks(page, "python")))
    return subprocess.check_output([sys.executable, script], cwd=output_directory, text=True)
