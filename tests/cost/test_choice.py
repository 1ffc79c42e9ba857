from polysched.cost.choice import fastest


def test_the_preferred_alternative_stays_unless_another_is_clearly_faster():
    assert fastest("abc", {"a": 1.2, "b": 1.0, "c": 1.1}.get) == "a"
    assert fastest("abc", {"a": 1.3, "b": 1.2, "c": 1.0}.get) == "b"
