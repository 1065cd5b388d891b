import pytest

from vidprep import UsageError
from vidprep.manifests import parse_class_map


@pytest.mark.parametrize(
    "class_map",
    [
        'no fight=calm,"hit, run=caf\u00e9"',
        ' no fight = calm , "hit, run=cafe\u0301",',
        'no fight=calm\r\n"hit, run=caf\u00e9"\r\nno fight=calm',
        {"no fight": "calm ", "hit, run": "caf\u00e9"},
    ],
)
def test_equivalent_class_maps_are_parsed_alike(class_map):
    assert parse_class_map(class_map) == {"no fight": "calm", "hit, run": "caf\u00e9"}


@pytest.mark.parametrize(
    ("class_map", "expected_message"),
    [
        ("", "has no pair"),
        ("a:b", "'a:b', which is not OLD=NEW"),
        ("a=b;c=d", "not OLD=NEW"),
        ("a=", "two class names"),
        ({"a": 1}, "two class names"),
        ("a=b,a=c", "both 'b' and 'c'"),
        (["a=b"], "a string or a mapping"),
    ],
)
def test_an_invalid_class_map_is_refused(class_map, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        parse_class_map(class_map)
