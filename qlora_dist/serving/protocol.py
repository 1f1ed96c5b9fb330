"""The requests of OpenAI's API, as far as they are honoured, and its errors. Any other parameter is refused."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from qlora_dist.data.parse.values import parse_json
from qlora_dist.errors import InputError
from qlora_dist.serving.prompts import PromptTooLong, refuse_non_text

MAX_CHOICES = 128
_MAX_ERROR_CHARACTERS = 1000

JsonObject = dict[str, Any]
_IdleValues = Mapping[str, tuple[object, ...] | None]
StopString = Annotated[str, Field(min_length=1, max_length=256)]


class ApiError(Exception):
    """A failed request, with its HTTP status."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {
            "error": {"message": message[:_MAX_ERROR_CHARACTERS], "type": kind, "param": param, "code": code}
        }

    @classmethod
    def from_input_error(cls, error: InputError) -> "ApiError":
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
        return cls(400, f"{error.cause} {error.fix}", code=code)


class _Fields(BaseModel):
    """An object of a request. A null counts as left out, and so does a key of `idle` with a value listed there."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    idle: ClassVar[_IdleValues] = {}
    """Keys that change no result: with these values or, for None, with any."""

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_keys(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        return {
            key: value
            for key, value in given.items()
            if value is not None and (idle := cls.idle.get(key, ())) is not None and value not in idle
        }


class _ImageUrl(_Fields):
    idle = {"detail": ("auto", "high")}
    url: str

    @field_validator("url")
    @classmethod
    def _is_data_url(cls, url: str) -> str:
        if not (url.startswith("data:") and url.partition(",")[0].endswith(";base64")):
            raise ValueError(
                "Send the image as a data URL in base64. No address is fetched, and no file read"
            )
        return url


class _ImagePart(_Fields):
    type: Literal["image_url"]
    image_url: _ImageUrl


class _TextPart(_Fields):
    type: Literal["text"]
    text: str


class _CalledFunction(_Fields):
    idle = {"parsed_arguments": None}
    name: str
    arguments: str

    @field_validator("arguments")
    @classmethod
    def _is_json_object(cls, text: str) -> str:
        if not isinstance(arguments := parse_json(text or "{}", "A tool call's arguments"), dict):
            raise ValueError("The arguments are not a JSON object")
        refuse_non_text(arguments)
        return text


class _ToolCall(_Fields):
    idle = {"index": None}
    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


class ChatMessage(_Fields):
    idle: ClassVar[_IdleValues] = {"annotations": ([],), "tool_calls": ([],), "parsed": None}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[_TextPart | _ImagePart, Field(discriminator="type")]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _fits_role(self) -> Self:
        if self.role != "assistant" and (self.content is None or self.tool_calls or self.reasoning_content):
            raise ValueError("Only the assistant's message may lack content, or have calls or reasoning")
        if self.role != "user" and self.image_count:
            raise ValueError("Only the user's message may have images")
        if self.content is None:
            self.content = ""
        return self

    @property
    def image_count(self) -> int:
        return sum(isinstance(it, _ImagePart) for it in self.content) if isinstance(self.content, list) else 0


class _FunctionName(_Fields):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")


class Function(_FunctionName):
    description: str | None = None
    parameters: JsonObject = Field(default_factory=dict)
    strict: bool = False


class _Tool(_Fields):
    type: Literal["function"]
    function: Function


class _NamedTool(_Fields):
    type: Literal["function"]
    function: _FunctionName


class _NamedSchema(_Fields):
    idle = dict.fromkeys(("name", "description", "strict"))
    body: JsonObject = Field(alias="schema")


class _ResponseFormat(_Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("The type json_schema, and no other, comes with a json_schema")
        return self


class _StreamOptions(_Fields):
    idle = {"include_obfuscation": None}
    include_usage: bool = False


class SamplingRequest(_Fields):
    """What the two kinds of request share."""

    idle = {
        **dict.fromkeys(("user", "metadata", "safety_identifier", "service_tier", "prompt_cache_key")),
        **dict.fromkeys(("store", "echo"), (False,)),
        **dict.fromkeys(("best_of", "repetition_penalty"), (1,)),
        "modalities": (["text"],),
    }
    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[StopString] = Field(default_factory=list, max_length=16)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[
        Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field(default_factory=dict)
    response_format: _ResponseFormat | None = None
    stream: bool = False
    stream_options: _StreamOptions = Field(default_factory=_StreamOptions)

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _keeps_json_whole(self) -> Self:
        if self.stop and self.response_schema is not None:
            raise ValueError("A stop string could cut the JSON of a response_format. Leave stop out")
        return self

    @property
    def response_schema(self) -> JsonObject | None:
        if self.response_format is None or self.response_format.type == "text":
            return None
        return named.body if (named := self.response_format.json_schema) else {"type": "object"}


class CompletionRequest(SamplingRequest):
    """A request to /v1/completions."""

    max_tokens: int | None = Field(16, ge=1)
    prompt: list[str] | list[list[int]] = Field(min_length=1)
    logprobs: int | None = Field(None, ge=0, le=20)

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_prompts(cls, prompt: object) -> object:
        is_ids = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
        return [prompt] if isinstance(prompt, str) or is_ids else prompt

    @model_validator(mode="after")
    def _is_few(self) -> Self:
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise ValueError(f"The prompts times n are over the limit of {MAX_CHOICES} completions")
        return self


class ChatRequest(SamplingRequest):
    """A request to /v1/chat/completions."""

    messages: list[ChatMessage] = Field(min_length=1, max_length=5000)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[_Tool] = Field(default_factory=list, max_length=128)
    tool_choice: Literal["none", "auto", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = Field(None, pattern="^[a-z]{1,16}$")
    chat_template_kwargs: dict[str, bool | int | Annotated[str, Field(max_length=4096)]] = Field(
        default_factory=dict, max_length=16
    )

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ")
        self.max_tokens = self.max_tokens or self.max_completion_tokens
        if len({it.function.name for it in self.tools}) < len(self.tools):
            raise ValueError("Two tools have the same name")
        if self.must_call and not self.callable_functions:
            raise ValueError("tool_choice asks for a tool that is not among the tools")
        if self.callable_functions and self.response_schema is not None:
            raise ValueError("A response_format leaves no way to call a tool. Set tool_choice to none")
        return self

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def callable_functions(self) -> list[Function]:
        functions = [it.function for it in self.tools]
        if isinstance(self.tool_choice, _NamedTool):
            return [it for it in functions if it.name == self.tool_choice.function.name]
        return [] if self.tool_choice == "none" else functions


R = TypeVar("R", bound=SamplingRequest)


def parse_body(body: bytes) -> JsonObject:
    """Reads JSON as a training row is read, so that a number in a tool's schema keeps its spelling."""
    try:
        fields = parse_json(body.decode(), "The body")
    except UnicodeDecodeError:
        raise ApiError(400, "The body is not UTF-8.") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body is not a JSON object.")
    refuse_non_text(fields)
    return fields


def validate_request(kind: type[R], fields: JsonObject) -> R:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        # Of a union's faults, the deepest is that of the form that was meant.
        fault = max(error.errors(include_input=False), key=lambda it: len(it["loc"]))
    # Its place also names the member of each union.
    steps = (str(it) for it in fault["loc"] if "[" not in str(it) and it != _NamedTool.__name__)
    param = re.sub(r"\b(text|image_url)\.\1\b", r"\1", ".".join(steps))[:200] or None
    if fault["type"] == "extra_forbidden":
        raise ApiError(400, f"{param} is not supported. Leave it out.", param, "unsupported_parameter")
    message = fault["msg"].removeprefix("Value error, ")
    raise ApiError(400, f"{param}: {message}." if param else f"{message}.", param)
