import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_snippets_run(device, capsys):
    names = {}
    for snippet in re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL):
        exec(snippet, names)
    assert capsys.readouterr().out == "[0. 2. 4. 6.]\n"
    assert (names["out"] == 1).all()
    assert names["columns"].scales.shape == (32, 512)


def test_every_link_of_the_manual_leads_to_a_file():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [page.parent / to for page in pages for to in re.findall(r"\]\(((?!http)[\w./-]+)[)#]", page.read_text())]
    assert len(links) > len(pages)
    assert [link for link in links if not link.exists()] == []
