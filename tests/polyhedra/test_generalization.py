import islpy as isl

from polysched.polyhedra.generalization import generalized, specialized

RELATIONS = [
    isl.Map("{ S[i] -> T[j] : 0 <= i <= 35 and j = 36 - i }"),
    isl.Map("[N] -> { T[i] -> T[j] : 2 <= i < j < N and i + j <= 71 and j >= 20 }"),
]


def test_the_relations_are_the_same_at_the_actual_extents():
    general, actual = generalized(RELATIONS)
    assert actual.dim(isl.dim_type.param) == 3
    for before, after in zip(RELATIONS, general, strict=True):
        assert after.intersect_params(actual).is_equal(before.intersect_params(actual))
        (piece,) = after.get_basic_maps()
        assert all(abs(face.get_constant_val().to_python()) < 20 for face in piece.get_constraints())


def test_a_schedule_gets_the_extents_back():
    tree = isl.Schedule(
        """{ domain: "{ S[i] : 0 <= i < 37 }", child: { schedule: "[P] -> [{ S[i] -> [(P - i)] }]" } }"""
    )
    found = specialized(tree.get_root(), isl.Set("[P] -> { : P = 36 }")).get_schedule().get_map()
    assert found.intersect_domain(tree.get_domain()).is_equal(isl.UnionMap("{ S[i] -> [36 - i] : 0 <= i < 37 }"))
