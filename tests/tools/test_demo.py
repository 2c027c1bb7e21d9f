from cubind._cli import tour
from tests.support.command_line import cubind, error_of


def test_says_where_it_ran(device):
    outcome = cubind("demo")
    assert outcome.status == 0, outcome.err
    assert "polynomial<4>" in outcome.out
    assert outcome.out.count("registers") == 2
    assert "The tuned backend gives the same bytes" in outcome.out
    if device == "cuda":
        assert "All checks passed on the GPU" in outcome.out
    else:
        assert "The kernels run in the emulator, as sm_90a" in outcome.out
        assert "All checks passed in the emulator" in outcome.out


def test_a_wrong_result_fails_it(monkeypatch):
    monkeypatch.setattr(tour, "polynomial", lambda x, terms: tour._horner(x, terms).at[3, 5].add(1))
    assert "in 1 places, first at [3, 5]" in error_of("demo")
