from bench.harness import ROOT
from tests.mutations import MUTATIONS


def test_each_promise_has_a_mutation_that_still_applies():
    assert {mutation.promise for mutation in MUTATIONS} == set(range(1, 9))
    assert [m for m in MUTATIONS if (ROOT / m.file).read_text().count(m.sound) != 1] == []
