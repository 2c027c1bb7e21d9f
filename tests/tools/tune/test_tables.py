"""Which config a call gets, and the files that say so."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import cubind as cb
from cubind import _core
from cubind._calls import knobs as _knobs
from cubind._op.library import LibraryOp
from tests import ROOT
from tests.support.command_line import cubind, error_of
from tests.tools.tune.tuned_ops import launch_scale, scaled, table_text

pytestmark = pytest.mark.usefixtures("for_hopper")

ATTENTION = LibraryOp("attention")
GOLDEN = Path(__file__).with_name("golden") / "tunings_v1.json"
SHIPPED = ROOT / "src/cubind/dispatch/shipped/sm_90a.json"
X = cb.Spec(4096, "float32")
PROBLEM = "scaled(x: float32[4096]; factor)"
MATRIX = cb.Spec((64, 4096), "bfloat16")


def plan_text(x=X, **knobs):
    return str(scaled.plan(x, factor=2.0, **knobs))


def test_explicit_comes_before_the_table_and_that_before_the_heuristic(tuning_dir, monkeypatch):
    heuristic, tuned, explicit = plan_text(), plan_text(block=256, tile=(2, 1)), plan_text(block=64)
    assert heuristic == plan_text(block=128, tile=(1, 2))
    assert len({heuristic, tuned, explicit}) == 3
    shutil.copy(GOLDEN, tuning_dir / "sm_90a.json")
    assert plan_text() == plan_text(block=None) == tuned
    assert plan_text(block=64) == explicit
    assert cb.explain(scaled, X, factor=0.5).config == {"block": 256, "tile": (2, 1)}
    assert cb.explain(scaled, cb.Spec(4097, "float32"), factor=2.0).config == {}
    monkeypatch.setenv("CUBIND_TUNINGS", " Off ")
    assert plan_text() == heuristic


def test_a_library_op_takes_the_table_in_jax_too(tuning_dir):
    def lowered(**options):
        traced = jax.jit(lambda x: cb.mxfp8.quantize(x, "RowWise", **options)).trace(np.zeros((64, 4096), "bfloat16"))
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    heuristic, tuned = lowered(), lowered(config={"warps_down": 1})
    shutil.copy(GOLDEN, tuning_dir / "sm_90a.json")
    assert lowered() == tuned != heuristic
    assert lowered(config={"load_hint": 0}) != tuned
    assert cb.explain(cb.mxfp8.quantize, MATRIX, backend="portable").config == {}


def attention_problem(max_count=3, **attributes):
    q, kv = cb.Spec((1, 512, 4, 64), "bfloat16"), cb.Spec((1, 512, 2, 64), "bfloat16")
    lists = cb.Spec((1, 1, 4, max_count), "int32"), cb.Spec((1, 1, 4), "int32")
    invocation = ATTENTION.invocation(("q", "k", "v", "indices", "counts"), {"block_size": 128, **attributes})
    return invocation.problem([q, kv, kv, *lists])


def test_attention_is_keyed_on_max_count_but_not_on_spelling():
    stored = json.loads(GOLDEN.read_text())["entries"][0]["problem"]
    assert attention_problem(causal=True) == attention_problem(causal="Top_Left", scale=0.5) == stored
    others = [{}, {"causal": "bottom_right"}, {"max_count": 4, "causal": True}, {"deterministic": True}]
    assert len({stored, *(attention_problem(**each) for each in others)}) == 5


def test_the_shipped_table_suits_the_ops_and_comes_after_the_users(tuning_dir):
    assert "the shipped sm_90a.json has no entry" in str(cb.explain(cb.mxfp8.quantize, MATRIX))
    entries = json.loads(SHIPPED.read_text())["entries"]
    for entry in entries:
        knobs = LibraryOp(entry["problem"].partition("(")[0]).invocation((), {}).knobs
        assert all(value in knobs[name] for name, value in entry["config"].items())
    # Planning compiles, so one entry stands for all.
    for entry in [each for each in entries if each["problem"].startswith("attention(")][:1]:
        sizes = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", entry["problem"])}
        q = cb.Spec([sizes[name] for name in ("batch", "q_len", "heads", "dim")], "bfloat16")
        rows = (1, sizes["mask_heads"], sizes["q_len"] // sizes["block_size"])
        specs = [q, q, q, cb.Spec((*rows, sizes["max_count"]), "int32"), cb.Spec(rows, "int32")]
        invocation = ATTENTION.invocation(("q", "k", "v", "indices", "counts"), {"block_size": sizes["block_size"]})
        assert invocation.decide(specs)[1][:2] == ("shipped table", entry["config"])
        own = {**entry["config"], "l2_mib": 0}
        (tuning_dir / "sm_90a.json").write_text(table_text((entry["problem"], "tuned", own)))
        assert invocation.decide(specs)[1][:2] == ("user table", own)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_may_be_saved_by_any_editor(tuning_dir, encoding):
    text = table_text((PROBLEM, "scaled", {"block": 64}, {"remark": 'café 🙂 "\\'}))
    text = json.dumps(json.loads(text), indent="\t", ensure_ascii=False).replace("\n", "\r\n")
    (tuning_dir / "sm_90a.json").write_bytes(text.encode(encoding))
    assert cb.explain(scaled, X, factor=2.0).config == {"block": 64}


GOOD = table_text((PROBLEM, "scaled", {"block": 64}))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "line 1: expected a value, found the end of the file"),
        (GOOD[:-30], "found the end of the file"),
        (GOOD + "}", "expected the end of the file"),
        ("[" * 100000, "values may nest 32 deep"),
        ("[]", "must be an object"),
        (GOOD.replace("64", "64,"), "line 11: expected a name in double quotes"),
        (GOOD.replace("64", "6.5"), 'line 10: "block" must be an integer or text'),
        (GOOD.replace("64", '"\udce9"'), "line 10 is not UTF-8"),
        (GOOD.replace("64", r'"\ud800"'), "line 10: expected both halves"),
        (GOOD.replace("64", "“" * 9), 'found "“““““““"'),
        (GOOD.replace("64", "9" * 30), "must be an integer"),
        (GOOD.replace("64", '64, "block": 128'), '"block" is repeated'),
        (GOOD.replace('"backend"', '"back end"'), '"backend" is missing'),
        (GOOD.replace('"format_version": 1', '"format_version": 2'), "upgrade cubind"),
        (table_text((PROBLEM, "scaled", {}, {"seconds": -1})), '"seconds" must be a number from 0 up'),
        (table_text(*[(PROBLEM, "scaled", {})] * 2), "an earlier entry has the same problem"),
        (table_text((PROBLEM, "scaled", {"block": 64}), arch="sm_80"), "is for sm_80, not sm_90a"),
        (
            table_text((PROBLEM, "scaled", {"block": 65})),
            "no longer suits: the op declares no block=65; its values are [",
        ),
        (table_text((PROBLEM, "scaled", {"stages": 2})), "the op declares no stages=2"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_table_costs_one_warning_and_nothing_else(tuning_dir, text, reason):
    heuristic = plan_text()
    (tuning_dir / "sm_90a.json").write_bytes(text.encode(errors="surrogateescape"))
    assert reason in str(cb.explain(scaled, X, factor=2.0))
    with pytest.warns(cb.FallbackWarning, match=re.escape(reason)) as seen:
        assert plan_text() == plan_text() == heuristic
    assert len(seen) == 1
    assert str(tuning_dir) in str(seen[0].message)


@pytest.mark.parametrize("config", [{"warps_down": 3}, {"warps_down": "two"}, {"tile": 1}])
def test_a_library_op_passes_over_a_config_that_it_refuses(tuning_dir, config):
    heuristic = str(cb.mxfp8.quantize.plan(MATRIX))
    problem = cb.explain(cb.mxfp8.quantize, MATRIX).ops[0].problem
    (tuning_dir / "sm_90a.json").write_text(table_text((problem, "tuned", config)))
    with pytest.warns(cb.FallbackWarning, match="no longer suits: mxfp8.quantize: config"):
        assert str(cb.mxfp8.quantize.plan(MATRIX)) == heuristic


def test_the_format_is_written_as_it_was(tuning_dir):
    assert cubind("tune", "--merge", GOLDEN).out.startswith("Merged 3 of 3 entries into")
    assert (tuning_dir / "sm_90a.json").read_text() == GOLDEN.read_text()


def test_merging_keeps_the_later_entry_and_sorts_by_card(tuning_dir, tmp_path):
    odd = 'f(x; name="a\\b\n\x01é")'
    files = {
        "new": table_text(("f()", "f", {"n": 2}, {"tuned_at": 20}), card="NVIDIA H200"),
        "old": table_text(("f()", "f", {"n": 1}, {"tuned_at": 10}), (odd, "f", {}), card="nvidia h200"),
        "other": table_text(card="../A100", arch="sm_80"),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert cubind("tune", *(f"--merge={tmp_path / name}" for name in files)).status == 0
    assert sorted(file.name for file in tuning_dir.glob("*.json")) == ["---a100.json", "nvidia-h200.json"]
    entries = json.loads((tuning_dir / "nvidia-h200.json").read_text())["entries"]
    assert {entry["problem"]: entry["config"] for entry in entries} == {"f()": {"n": 2}, odd: {}}


def test_a_merge_counts_what_it_changes_and_names_what_it_refuses(tuning_dir, tmp_path):
    def merge(*entries, **header):
        (tmp_path / "theirs.json").write_text(table_text(*entries, card="X", **header))
        return cubind("tune", "--merge", tmp_path / "theirs.json")

    new, old = (("f()", "f", {"n": time}, {"tuned_at": time}) for time in (20, 10))
    assert merge(new).out.startswith("Merged 1 of 1 entry into")
    assert merge(new).out.startswith("Merged 0 of 1 entry into")
    assert re.match("Merged 1 of 2 entries into .*or later ones", merge(old, ("g()", "g", {})).out, re.DOTALL)
    assert f"merge {tmp_path / 'theirs.json'} into {tuning_dir / 'x.json'}: " in merge(arch="sm_80").err
    assert "as in --merge b.json" in error_of("tune", "--merge", GOLDEN, "b.json")


def test_a_linked_table_stays_linked(tuning_dir, tmp_path):
    (tmp_path / "shared.json").write_text(table_text())
    (tuning_dir / "sm_90a.json").symlink_to(tmp_path / "shared.json")
    assert cubind("tune", "--merge", GOLDEN).status == 0
    assert (tuning_dir / "sm_90a.json").is_symlink()
    assert len(json.loads((tmp_path / "shared.json").read_text())["entries"]) == 3


@pytest.mark.parametrize("stored", ["fast", "'fast'"])
def test_a_string_needs_no_second_pair_of_quotes(stored):
    assert _knobs.from_stored({"mode": stored}, {"mode": ("exact", "fast")}) == {"mode": "fast"}


def test_a_damaged_table_is_never_overwritten(tuning_dir, tmp_path):
    (tuning_dir / "sm_90a.json").write_text(GOOD[:-5])
    assert "Nothing is added to it; mend or delete the file" in error_of("tune", "--merge", GOLDEN)
    assert (tuning_dir / "sm_90a.json").read_text() == GOOD[:-5]
    assert "cannot read" in error_of("tune", "--merge", tmp_path / "absent.json")


def test_writers_at_once_lose_nothing(tuning_dir):
    settings = _core.PlanSettings.from_environment()

    def save(number):
        table = _core.TuningTable.of_card(settings.target())
        table.set(f"f({number})", "f", {"n": number}, 1.0, 2.0, 0)
        table.save(settings, True)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(save, range(40)))
    assert len(_core.TuningTable.read(tuning_dir / "sm_90a.json")) == 40


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        (["block"], "map names to values"),
        ({"block": 128}, "the knob block has the values 128"),
        ({"block": "fast"}, "list numbers, bools, strings or tuples"),
        ({"block": ()}, "list numbers"),
        ({"block": [object()]}, "list numbers"),
        ({"stages": (1, 2)}, "stages is a knob, so the plan function must take it by keyword"),
        ({"out": (1, 2)}, "must take it by keyword"),
    ],
)
def test_bad_knobs_are_refused(knobs, message):
    with pytest.raises(cb.InvalidArgument, match=message):
        cb.op(outputs=lambda x: x, knobs=knobs)(lambda plan, x, out, *, block: None)


def test_only_the_first_plan_function_gets_knobs(monkeypatch):
    @cb.op(outputs=lambda x: x, reference=lambda x: x, knobs={"block": np.array([64, 32])})
    def picky(plan, x, out, *, block):
        raise cb.Unsupported(f"no blocks of {block!r}")

    picky.fallback(lambda plan, x, out: launch_scale(plan, x, out, 1.0, 128))
    assert cb.explain(picky, X).ops[0].other_backends["picky"] == "no blocks of 64"
    assert cb.explain(picky, X, block=7).ops[0].other_backends["picky"] == "no blocks of 7"
    assert picky(np.ones(2), block=32).tolist() == [1, 1]


def test_fields_that_cubind_does_not_know_survive_every_rewrite(tuning_dir, tmp_path):
    def write(path, entries, **fields):
        path.write_text(json.dumps(json.loads(table_text(*entries)) | fields))

    def notes():
        table = json.loads(own.read_text())
        kept = {entry["problem"]: (entry["config"], entry.get("note"), entry.get("by")) for entry in table["entries"]}
        return table["note"], table["more"], kept

    own, theirs = tuning_dir / "sm_90a.json", tmp_path / "theirs.json"
    more = {"José": [1.5e-3, None, True, {"a\n": '"'}], "empty": {}}
    write(own, [(name, "b", {"n": 1}, {"note": "mine", "tuned_at": 5}) for name in "abc"], note="my table")
    later, earlier = {"by": "them", "tuned_at": 9}, {"note": "old", "by": "them", "tuned_at": 1}
    write(theirs, [("b", "b", {"n": 2}, later), ("c", "b", {"n": 2}, earlier), ("d", "b", {}, earlier)], more=more)
    expected = {
        "a": ({"n": 1}, "mine", None),
        "b": ({"n": 2}, "mine", "them"),
        "c": ({"n": 1}, "mine", "them"),
        "d": ({}, "old", "them"),
    }
    for count in (3, 0):
        assert f"Merged {count} of 3" in cubind("tune", "--merge", theirs).out
        assert notes() == ("my table", more, expected)

    settings = _core.PlanSettings.from_environment()
    tuned = _core.TuningTable.of_card(settings.target())
    tuned.set("b", "b", {"n": 3}, 1.0, 2.0, 0)
    tuned.save(settings, True)
    assert notes() == ("my table", more, expected | {"b": ({"n": 3}, "mine", "them")})
