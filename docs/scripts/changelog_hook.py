"""An MkDocs hook: show CHANGELOG.md as a page, with its links into docs/ made relative."""

from pathlib import Path


def on_page_markdown(markdown, page, config, files):
    if page.file.src_uri != "changelog.md":
        return markdown
    changelog = Path(config.config_file_path).with_name("CHANGELOG.md")
    return changelog.read_text(encoding="utf-8").replace("](docs/", "](")
