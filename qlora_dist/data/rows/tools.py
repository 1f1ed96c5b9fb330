"""Tool calls and tool definitions in each provider's spelling, brought to OpenAI's."""

from qlora_dist.data.rows.ledger import Fields, Ledger, fields_of, take
from qlora_dist.data.rows.names import is_empty, is_harmless, snake_case
from qlora_dist.data.rows.values import BadRow, as_object, as_objects, parse_json

TOOL_COLUMNS = ("tools", "functions", "toolconfig", "tool_config")
ID_KEYS = ("tool_call_id", "tool_use_id", "call_id", "id")
_SCHEMA_KEYS = ("parameters", "input_schema", "parameters_json_schema")
_FUNCTION_KEYS = ("name", "description", "parameters")
_VERTEX_TYPES = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "NULL")


def read_call(call: Fields, what: str, ledger: Ledger) -> Fields:
    """Returns a tool call with its name, and its arguments as an object, under `function`."""
    outer = inner = fields_of(call, f"{what}'s tool call")
    function = call
    if nested := take(outer, "function"):
        function = as_object(nested, f"{what}'s tool call")
        inner = fields_of(function, f"{what}'s tool call")
    name = take(inner, "name", "tool_name")
    if not isinstance(name, str):
        raise BadRow(f"{what} has a tool call with no name.", "Give it a 'name' and 'arguments'.")
    arguments = take(inner, "arguments", "parameters", "args", "input")
    identity = take(outer, *ID_KEYS)
    take(outer, "type")
    if outer.get("status") == "completed":
        del outer["status"]
    left = ledger.leave("tool call", outer, call)
    if inner is not outer:
        left = {**left, **ledger.leave("tool call", inner, function)}
    # Beside arguments that are written out as empty, only an object can be the real ones.
    left = left if arguments is None else {key: it for key, it in left.items() if isinstance(it, dict)}
    arguments = _decoded(arguments, f"{what}'s 'arguments'")
    suspects = [key for key, value in left.items() if not is_empty(value) and not is_harmless(key, value)]
    if suspects and not arguments:
        raise BadRow(
            f"{what} has a tool call with no arguments, and the unknown keys {suspects}.",
            "Put its arguments under 'arguments'. If it has none, name those keys in --ignore_columns.",
        )
    head = {} if identity is None else {"id": identity}
    return {**head, "type": "function", "function": {"name": name, "arguments": arguments}}


def read_tools(ledger: Ledger) -> list[Fields] | None:
    """Returns the tools that a row offers, each under `function`, where templates look for it."""
    tools = []
    for column in TOOL_COLUMNS:
        if column not in ledger or column in ledger.columns_read:
            continue
        listed = ledger[column]
        if column.endswith("config") and not is_empty(listed):
            config = as_object(listed, repr(column))
            fields = fields_of(config, repr(column))
            listed = take(fields, "tools")  # Bedrock's holds the tools; Vertex's, only settings
            ledger.leave("tool", fields, config)
        ledger.read(column)
        for tool in as_objects(listed, column):
            tools += _definitions(tool, ledger)
    return tools or None


def _decoded(arguments: object, what: str) -> Fields:
    # OpenAI stores the arguments as JSON text, and exports often encode that text once more.
    while isinstance(arguments, str) and arguments.lstrip().startswith('"'):
        arguments = parse_json(arguments, what)
    return as_object(arguments or {}, what)


def _definitions(tool: Fields, ledger: Ledger) -> list[Fields]:
    if isinstance(function := tool.get("function"), dict):
        kept = _without_ignored(tool, ("type", "function"), ledger)
        return [{**kept, "function": _function(function, ledger)}]
    fields = fields_of(tool, "A tool")
    if (declared := take(fields, "function_declarations")) is not None:
        functions = [_converted(it, ledger) for it in as_objects(declared, "functionDeclarations")]
        functions = [{key: _lower_types(value) for key, value in it.items()} for it in functions]
        ledger.leave("tool", fields, tool)
    elif (specification := take(fields, "tool_spec")) is not None:
        functions = [_converted(as_object(specification, "A 'toolSpec'"), ledger)]
        ledger.leave("tool", fields, tool)
    elif "type" not in tool and "function" not in fields:
        functions = [_function(tool, ledger)]
    elif tool.get("type") in ("function", "custom") and "name" in fields:
        functions = [_converted({key: value for key, value in tool.items() if key != "type"}, ledger)]
    else:  # built into the model, such as a code interpreter
        return [_without_ignored(tool, ("type", *_FUNCTION_KEYS), ledger)]
    return [{"type": "function", "function": function} for function in functions]


def _function(function: Fields, ledger: Ledger) -> Fields:
    """Templates print a definition as it stands, so one in OpenAI's form keeps its order and its nulls."""
    if function.get("parameters") is None and any(
        snake_case(key) in _SCHEMA_KEYS and value is not None for key, value in function.items()
    ):
        return _converted(function, ledger)
    return _without_ignored(function, _FUNCTION_KEYS, ledger)


def _converted(function: Fields, ledger: Ledger) -> Fields:
    fields = fields_of(function, "A tool")
    schema = take(fields, *_SCHEMA_KEYS)
    if isinstance(schema, dict) and list(schema) == ["json"]:  # Bedrock's wrapper
        schema = schema["json"]
    if isinstance(schema, str):
        schema = as_object(schema or {}, "A tool's schema")
    take(fields, "cache_control")
    known = {"name": take(fields, "name"), "description": take(fields, "description"), "parameters": schema}
    rest = ledger.leave("tool", fields, function, passed_on=True)
    return {**{key: value for key, value in known.items() if value is not None}, **rest}


def _without_ignored(entry: Fields, known: tuple[str, ...], ledger: Ledger) -> Fields:
    rest = {snake_case(key): value for key, value in entry.items() if key not in known}
    if not rest:
        return entry
    kept = ledger.leave("tool", rest, entry, passed_on=True)
    return {key: value for key, value in entry.items() if key in known or key in kept}


def _lower_types(schema: object) -> object:
    """Vertex writes a schema's types in capitals."""
    if isinstance(schema, list):
        return [_lower_types(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: value.lower() if key == "type" and value in _VERTEX_TYPES else _lower_types(value)
        for key, value in schema.items()
    }
