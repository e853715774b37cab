"""MkDocs hooks that add the pages at the repository's top level to the site."""

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

TOP_LEVEL = ("CHANGELOG.md", "CONTRIBUTING.md")


def on_files(files: Files, config: Any) -> Files:
    for name in TOP_LEVEL:
        text = Path(config.config_file_path).with_name(name).read_text("utf-8")
        files.append(File.generated(config, name, content=text.replace("](docs/", "](")))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    for name in TOP_LEVEL:
        markdown = markdown.replace(f"../{name}", name)
    return markdown
