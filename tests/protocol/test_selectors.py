import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeward_protocol.capabilities import Capabilities, Cpu
from edgeward_protocol.errors import BadInput
from edgeward_protocol.selectors import MAX_LISTED_IDS, brief, device_facts, parse_selector, selector_of_ids

FACTS = device_facts(
    "ab" * 10,
    "gate 7",
    True,
    {"site": "berlin", "note": "a,b"},
    Capabilities(kind="ryzen", cpu=Cpu(cores=8, instruction_sets=("avx2", "fma"))),
)


@pytest.mark.parametrize(
    ("selector", "matches"),
    [
        ("all", True),
        ("gate 7", True),
        ("gate*", True),
        ("other,gate 7", True),
        ("gate", False),
        (" site = berlin , kind != radeon ", True),
        ("site=berlin,kind=radeon", False),
        ("site=paris|berlin", True),
        ("floor!=3", True),
        ('note="a,b"', True),
        ("cpu.cores>=8", True),
        ("cpu.cores>8", False),
        ("cpu.instruction_sets=avx2", True),
        ("cpu.instruction_sets!=avx2", False),
        ("online=true,simulated=false", True),
    ],
)
def test_selector_matches_labels_names_and_capabilities(selector, matches):
    assert parse_selector(selector).matches(FACTS) is matches


@pytest.mark.parametrize("selector", ["", " ", "site=", "=berlin", "a=b,", 'a="b', "a=b=c", "cpu.cores>many"])
def test_malformed_selector_is_refused_and_never_means_all(selector):
    with pytest.raises(BadInput, match="is not valid"):
        parse_selector(selector)


def test_list_of_ids_may_be_longer_than_other_selectors_but_not_endless():
    others = [f"{number:020x}" for number in range(MAX_LISTED_IDS - 1)]
    assert not parse_selector(selector_of_ids(others)).matches(FACTS)
    assert parse_selector(selector_of_ids([*others, "ab" * 10])).matches(FACTS)
    narrowed = selector_of_ids([*others[:900], "ab" * 10]) + ",site="
    assert [parse_selector(narrowed + site).matches(FACTS) for site in ("berlin", "paris")] == [True, False]
    assert brief(selector_of_ids(others[:900])) == "900 chosen devices"
    with pytest.raises(BadInput, match="the limit"):
        parse_selector(selector_of_ids([*others, "a", "b"]))


@given(st.text(alphabet='ab1=!<>,|*"[ .', max_size=20))
def test_any_text_is_a_selector_or_bad_input(text):
    try:
        selector = parse_selector(text)
    except BadInput as error:
        assert text in str(error)  # noqa: PT017
    else:
        assert selector.matches(FACTS) in (True, False)
