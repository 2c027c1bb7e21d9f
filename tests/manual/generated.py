"""The parts of pages that programs write."""

import re


def _split(page):
    return re.fullmatch(
        r"(.*?<!-- Written by [^\n]* -->\n)(.*)(<!-- End -->\n.*)", page.read_text(), re.DOTALL
    ).groups()


def read(page):
    return _split(page)[1].strip()


def write(page, text):
    before, _, after = _split(page)
    page.write_text(f"{before}\n{text}\n\n{after}")


def table(header, rows):
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
