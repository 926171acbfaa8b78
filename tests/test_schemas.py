import json

import pytest

import everlite
import tiny

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "age": {"$ref": "#/$defs/age"}},
    "required": ["name", "age"],
    "additionalProperties": False,
    "$defs": {"age": {"type": "integer", "minimum": 0, "maximum": 120}},
}


def test_answers_follow_the_schema_in_a_batch_across_evictions(bundle):
    model = everlite.load(bundle, context=32)
    results = model.generate([tiny.tokens(20, seed) for seed in range(8)], temperature=1, seed=0, json_schema=SCHEMA)
    for result in results:
        value = json.loads(result.text)
        assert len(value["name"]) <= 6
        assert 0 <= value["age"] <= 120
        assert (list(value), result.finish_reason) == (["name", "age"], "stop")
        assert result.stats.evictions
    assert len({result.text for result in results}) > 4


def test_an_answer_that_is_cut_short_says_so(model):
    result = model.generate("a", 5, json_schema=SCHEMA)
    assert (result.text, result.finish_reason) == ('{"nam', "length")


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("object", "must be a JSON object"),
        ({"type": "shape"}, "shape"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "cannot be followed"),
        ({"$ref": "#/$defs/absent"}, "cannot be followed"),
        ({"const": {1, 2}}, "malformed"),
        (nested(40), "nested more than 32"),
        ({"description": "x" * 200_000}, "over the limit"),
    ],
)
def test_bad_schemas(model, schema, message):
    with pytest.raises(everlite.Error, match=message):
        model.stream("a", json_schema=schema)
