from itertools import permutations

from asyncslice.people import leaders


def test_ids_that_share_things_through_others_get_the_least_id_in_any_order():
    ties = [("d", 1), ("c", 1), ("c", 2), ("b", 2), ("a", 3)]
    for order in permutations(ties):
        assert leaders(order) == {"a": "a", "b": "b", "c": "b", "d": "b"}
