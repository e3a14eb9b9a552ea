"""The bodies of the OpenAI API's requests. A parameter that is not implemented is refused by name."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, StrictInt, ValidationError

from tensorwire_engine.core.errors import InvalidArguments, Unimplemented, brief, from_validation
from tensorwire_engine.core.memory import Model

from ..generation.sampler import MOST_LOGPROBS

MOST_CHOICES = 128
_MOST_INPUTS = 2048
_MOST_MESSAGES = 8192


def _unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("has half of a surrogate pair, which is not Unicode") from None
    return text


def _prompt(value: object) -> object:
    if not (isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})):
        raise ValueError(f"needs a text or a list of token ids, got {brief(value)}")
    return _unicode(value) if isinstance(value, str) else value


def _listed(value: object) -> object:
    """One text, or one list of tokens, stands for a list of it."""
    is_one = not isinstance(value, list) or (value and isinstance(value[0], int))
    return [value] if is_one else value


def _joined(content: object) -> object:
    if not isinstance(content, list):
        return "" if content is None else content
    for part in content:
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise ValueError(f"only parts of the type text are supported, got {brief(part)}")
    return "\n".join(part["text"] for part in content)


Text = Annotated[str, AfterValidator(_unicode)]
Prompt = Annotated[str | list[int], PlainValidator(_prompt, json_schema_input_type=str | list[int])]
Penalty = Annotated[float, Field(ge=-2, le=2)]
LogprobCount = Annotated[StrictInt, Field(ge=0, le=MOST_LOGPROBS)]
Stop = Annotated[str, Field(min_length=1, max_length=1024)]


class Body(Model):
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {}
    """Parameters that are not implemented, with the values that ask for nothing. Clients often send those."""

    model: str
    """The name of a folder in `--models`."""
    user: str = ""
    """Cached prefixes are shared only between requests with the same token, and the same value here."""

    @classmethod
    def parse(cls, fields: Any) -> Self:
        if not isinstance(fields, dict):
            raise InvalidArguments(f"the body needs a JSON object, got {brief(fields)}")
        given = {key: own for key, own in fields.items() if own is not None and own not in cls.neutral.get(key, ())}
        for key in given.keys() - cls.model_fields.keys():
            raise Unimplemented(f"the parameter {brief(key)} is not supported; got {brief(given[key])}", argument=key)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise from_validation(error)._copy(argument=str(error.errors()[0]["loc"][0])) from None


class StreamOptions(Model):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class Generation(Body):
    """What completions and chat completions share."""

    max_tokens: Annotated[StrictInt, Field(ge=0)] | None = None
    n: Annotated[StrictInt, Field(ge=1, le=MOST_CHOICES)] = 1
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    """Like `top_p`, `top_k` and `repetition_penalty`, it defaults to the model's `generation_config.json`."""
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[StrictInt, Field(ge=-1, lt=2**31)] | None = None
    """0 and −1 keep every token."""
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    """As in Transformers. It also applies to the tokens of the prompt."""
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict, max_length=1024)
    seed: StrictInt | None = None
    stop: Annotated[
        list[Stop], Field(max_length=16), BeforeValidator(_listed, json_schema_input_type=str | list[str])
    ] = Field(default_factory=list)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    prompt_cache_key: str = ""
    """Separates cached prefixes, as `user` does."""


class CompletionRequest(Generation):
    neutral: ClassVar = {"best_of": (1,), "suffix": ("",)}

    prompt: Annotated[
        list[Prompt],
        Field(min_length=1, max_length=MOST_CHOICES),
        BeforeValidator(_listed, json_schema_input_type=Prompt | list[Prompt]),
    ]
    echo: bool = False
    logprobs: LogprobCount | None = None


class Message(Model):
    """A client may send an earlier answer back whole, with the fields that were empty in it."""

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Text, BeforeValidator(_joined, json_schema_input_type=str | list[dict[str, str]] | None)]
    name: Text | None = None
    refusal: None = None
    audio: None = None
    parsed: None = None
    function_call: None = None
    annotations: Annotated[list[Any], Field(max_length=0)] | None = None
    tool_calls: Annotated[list[Any], Field(max_length=0)] | None = None

    def for_template(self) -> dict[str, str]:
        fields = {"role": "system" if self.role == "developer" else self.role, "content": self.content}
        return fields | {"name": self.name} if self.name else fields


class ChatRequest(Generation):
    neutral: ClassVar = {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "parallel_tool_calls": (True, False),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "store": (False,),
        "service_tier": ("auto", "default"),
    }

    messages: Annotated[list[Message], Field(min_length=1, max_length=_MOST_MESSAGES)]
    max_tokens: Annotated[StrictInt, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[StrictInt, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: LogprobCount = 0
    chat_template_kwargs: dict[str, bool | int | Text] = Field(default_factory=dict)
    """Variables for the chat template, such as Qwen3's `enable_thinking`."""


class EmbeddingRequest(Body):
    input: Annotated[
        list[Prompt],
        Field(min_length=1, max_length=_MOST_INPUTS),
        BeforeValidator(_listed, json_schema_input_type=Prompt | list[Prompt]),
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: StrictInt | None = None
    """Only the model's own size is supported."""
