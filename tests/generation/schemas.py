"""Five JSON schemas of the kinds that applications use."""


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def text(most):
    return {"type": "string", "minLength": 1, "maxLength": most}


SCHEMAS = {
    "ticket": record(
        priority={"enum": ["low", "high", "très urgent"]},
        customer=record(name=text(8), vip={"type": "boolean"}),
        tags={"type": "array", "items": {"enum": ["billing", "login"]}, "minItems": 1, "maxItems": 3},
    ),
    "invoice": record(
        number={"type": "string", "pattern": "^INV-[0-9]{4}$"},
        date={"type": "string", "format": "date"},
        lines={"type": "array", "items": {"$ref": "#/$defs/line"}, "minItems": 1, "maxItems": 2},
    )
    | {
        "$defs": {
            "line": record(
                count={"type": "integer", "minimum": 1, "maximum": 99},
                price={"type": "number", "minimum": 0, "maximum": 500},
            )
        }
    },
    "tool call": {
        "anyOf": [
            record(
                name={"const": "weather"}, arguments=record(city=text(6), unit={"enum": ["C", "F", None]})
            ),
            record(name={"const": "ping"}, arguments=record(host={"type": "string", "format": "ipv4"})),
        ]
    },
    "event": record(
        id={"type": "string", "format": "uuid"},
        note={"anyOf": [text(5), {"type": "null"}]},
        at={
            "type": "array",
            "prefixItems": [{"type": "integer", "minimum": -90, "maximum": 90}] * 2,
            "items": False,
        },
    )
    | {"required": ["id"]},
    "outline": {
        "$ref": "#/$defs/node",
        "$defs": {
            "node": record(
                title=text(4), parts={"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 2}
            )
        },
    },
}
