"""The table of architectures in the manual, which is also the record that the tests compare with."""

import collections
import re

import transformers

from tests.manual import generated
from tests.manual.pages import DOCS
from tests.models.architectures.verdict import Verdict

PAGE = DOCS / "reference" / "architectures.md"
HEADER = ("Model type", "Architecture", "Attention", "Experts", "Compared")


def is_of_this_version():
    return f"Transformers {transformers.__version__} " in generated.read(PAGE)


def read():
    """Each Verdict, by the model type and the name of the class."""
    rows = re.findall(r"^\| `(.*?)` \| (.*?) \| (.*?) \| (.*?) \| (.*?) \|$", generated.read(PAGE), re.MULTILINE)
    return {(kind, name): Verdict(attention, compared, experts) for kind, name, attention, experts, compared in rows}


def write(verdicts):
    counts = collections.Counter(re.split("[:;]", verdict.attention)[0] for verdict in verdicts.values())
    summary = (
        f"Transformers {transformers.__version__} made this table. Of {len(verdicts)} architectures, "
        f"{counts['matches']} match, {counts['refused']} are refused, {counts['has none']} have no attention,\n"
        f"and {counts['not tried']} were not tried."
    )
    rows = [(f"`{kind}`", name, x.attention, x.experts, x.compared) for (kind, name), x in sorted(verdicts.items())]
    generated.write(PAGE, f"{summary}\n\n{generated.table(HEADER, rows)}")
