import json
import math
import re

import pytest

import everlite
import everlite_export
from support import tiny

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


@pytest.mark.parametrize("token", tiny.SPECIALS + tiny.TAGS)
def test_a_schema_may_spell_an_added_token(model, token):
    text = f"é {token}!"
    keyed = {"properties": {token: {"$ref": "#/$defs/a"}}, "required": [token], "$defs": {"a": {"const": [1, 2]}}}
    for schema, value in [
        ({"enum": [token]}, token),
        ({"const": text}, text),
        ({"type": "string", "pattern": f"^{re.escape(token)}$"}, token),
        (keyed | {"type": "object", "additionalProperties": False}, {token: [1, 2]}),
    ]:
        result = model.generate("a", json_schema=schema)
        assert (result.text, result.finish_reason) == (json.dumps(value, ensure_ascii=False), "stop")


def test_a_schema_is_followed_around_a_banned_token(tmp_path):
    checkpoint = tiny.write_checkpoint(tmp_path / "checkpoint")
    spec = tiny.tokenizer_json()
    spec["added_tokens"].append(spec["added_tokens"][-1] | {"id": 261, "content": "yes"})
    tiny.write_json(checkpoint / "tokenizer.json", spec)
    model = everlite.load(everlite_export.export(checkpoint, tmp_path / "bundle", "float32"), threads=1)
    assert 261 in model.generate("a", json_schema={"const": "yes"}).tokens
    assert model.generate("a", json_schema={"const": "yes"}, logit_bias={261: -math.inf}).tokens == list(b'"yes"')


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
