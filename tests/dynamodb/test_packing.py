"""Which plans share a transaction, and which lanes run side by side."""

from decimal import Decimal

from onceward._stores.dynamodb.algebra.plans import Change, Guard, Plan, Write
from onceward._stores.dynamodb.api.packing import MAX_BYTES, Member, lanes, unblocked
from tests.support import items

ADD = Change(write=Write(deltas={"n": Decimal(1)}))


def member(*names, size=0, **options):
    return Member(names[0], Plan({items[name]: ADD for name in names}, size), **options)


def packed(members, busy=(), **options):
    return lanes(unblocked(members, set(busy)), **options)


def shape(members, **options):
    return [
        [[each.owner for each in pack.members] for pack in lane]
        for lane in packed(members, **options)
    ]


def sizes(members):
    return [[len(pack) for pack in lane] for lane in shape(members)]


def test_later_packs_are_smaller():
    members = [member(f"a{n}", f"b{n}", f"c{n}") for n in range(10)]
    assert sizes(members) == [[4], [3], [2], [1]]
    assert [owner for (pack,) in shape(members) for owner in pack] == [m.owner for m in members]


def test_unrelated_plans_stay_within_the_bytes_of_a_transaction():
    assert sizes([member(name, size=MAX_BYTES // 2) for name in "abc"]) == [[2], [1]]
    assert sizes([member(name, size=MAX_BYTES // 3) for name in "abcdefg"]) == [[3], [3], [1]]


def test_so_do_related_ones_and_a_larger_plan_goes_alone():
    assert sizes([member("a", size=MAX_BYTES // 2)] * 2) == [[2]]
    assert sizes([member("a", size=MAX_BYTES + 1)] * 2) == [[1, 1]]


def test_a_suspects_pack_stays_small_whoever_joins_it():
    members = [member("a"), member("b", most=2), *map(member, "cdefgh")]
    assert shape(members)[0] == [["a", "b"]]


def test_a_lane_of_several_packs_is_never_folded_into_another():
    members = [member("x"), member("a", most=1), member("a", most=1), member("b", apart=True)]
    assert shape(members) == [[["x"]], [["a"], ["a"]], [["b"]]]
    assert shape([member("a", most=1), member("a"), member("y")]) == [[["a"], ["a"]], [["y"]]]


def test_plans_that_cannot_merge_stay_in_one_lane():
    absent = Member("absent", Plan({items["a"]: Change(Guard(False))}))
    assert shape([member("x"), member("a"), absent]) == [[["x"]], [["a"], ["absent"]]]


def test_only_a_large_contended_pack_is_opened_with_one_plan():
    def contended(number):
        return [member("hot", f"r{n}", apart=True) for n in range(number)]

    assert (sizes(contended(24)), sizes(contended(25))) == ([[24]], [[1, 24]])
    assert [len(pack.members) for pack in packed(contended(25), polling=False)[0]] == [25]


def test_a_busy_item_or_group_keeps_back_all_that_is_related_to_it():
    members = [member("a", "x"), member("b", "x", "y"), member("c", group="g"), member("d")]
    assert shape(members, busy=[items["y"]]) == [[["c", "d"]]]
    assert shape(members, busy=["g", items["d"]]) == [[["a", "b"]]]


def test_a_pack_with_much_room_waits_for_plans_that_are_about_to_be_staged():
    members = [member(f"a{n}") for n in range(70)]
    assert [len(pack) for (pack,) in shape(members, more_actions=200)] == [55]
    assert shape(members[:9], more_actions=200) == []
    assert shape([member("a", apart=True)], more_actions=200) == [[["a"]]]
