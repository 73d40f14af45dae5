"""The order of rebuilds, and what each one frees."""

from hypothesis import given, settings
from hypothesis import strategies as st

from recomp_plugin.planning.rebuild import Dependencies, Replay, rebuild_program

# norm -> up -> gelu, where value n is the result of call n.
MLP = (
    Dependencies((), (0,), False),
    Dependencies((0,), (1,), False),
    Dependencies((1,), (2,), True),
)


def test_the_first_request_runs_the_chain_in_forward_order_and_later_ones_find_their_values():
    first = Replay(0, False, ()), Replay(1, False, ()), Replay(2, False, ())
    assert rebuild_program(MLP, ((2,), (1,), (0,))) == (first, (), ())


def test_a_value_that_nobody_saved_is_freed_or_overwritten_by_its_last_reader():
    stage = Replay(0, False, ()), Replay(1, False, (0,)), Replay(2, True, (1,))
    assert rebuild_program(MLP, ((2,),)) == (stage,)


def test_a_branch_waits_until_backward_asks_for_it():
    calls = Dependencies((), (0,), False), *(Dependencies((0,), (n,), True) for n in (1, 2))
    late, early = rebuild_program(calls, ((2,), (1,)))
    assert late == (Replay(0, False, ()), Replay(2, False, ()))
    assert early == (Replay(1, True, (0,)),)


def test_an_input_that_is_read_twice_is_not_overwritten():
    calls = Dependencies((), (0,), False), Dependencies((0, 0), (1,), True)
    assert rebuild_program(calls, ((1,),))[0][1] == Replay(1, False, (0,))


@st.composite
def layers(draw):
    calls, count = [], 0
    for _ in range(draw(st.integers(1, 10))):
        reads = tuple(draw(st.lists(st.integers(0, count - 1), max_size=3))) if count else ()
        makes = tuple(range(count, count + draw(st.integers(1, 2))))
        calls.append(Dependencies(reads, makes, bool(reads) and draw(st.booleans())))
        count += len(makes)
    request = st.lists(st.integers(0, count - 1), min_size=1, max_size=3).map(tuple)
    return tuple(calls), tuple(draw(st.lists(request, min_size=1, max_size=5)))


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(layers())
def test_every_request_is_met_each_call_runs_once_and_nothing_is_left_over(layer):
    calls, requests = layer
    alive, ran = set(), []
    for request, stage in zip(requests, rebuild_program(calls, requests), strict=True):
        for call, overwrites, frees in stage:
            assert set(calls[call].reads) <= alive
            assert not overwrites or (calls[call].can_overwrite and calls[call].reads[0] in frees)
            alive = (alive | set(calls[call].makes)) - set(frees)
            ran.append(call)
        assert set(request) <= alive
    assert len(ran) == len(set(ran))
    assert alive == {value for request in requests for value in request}
