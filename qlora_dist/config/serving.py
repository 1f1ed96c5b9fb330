"""Settings of `serve` and `chat`."""

import os
import re
from dataclasses import dataclass
from typing import Any

from qlora_dist.config.commands import SamplingSettings
from qlora_dist.config.flags import flag, require_at_least, require_positive
from qlora_dist.errors import InputError

API_KEY_VARIABLE = "QLORA_DIST_API_KEY"
DEFAULT_MAX_LENGTH = 8192


@dataclass(frozen=True, kw_only=True)
class ConversationSettings:
    """Conversations"""

    system_prompt: str | None = flag(
        None, "For a conversation that has none. Default: the run's. null for none."
    )
    chat_template_kwargs: dict[str, Any] | None = flag(
        None, "Template variables, added to the run's. null for none."
    )
    max_length: int | None = flag(
        None,
        f"The most tokens of a prompt with its completion. Default: the model's context, up to {DEFAULT_MAX_LENGTH}.",
    )

    def __post_init__(self) -> None:
        require_at_least(self, 2, "max_length")


@dataclass(frozen=True, kw_only=True)
class ServeSettings:
    """Server"""

    host: str = flag(
        "127.0.0.1", "The address to listen on. Any but this machine's loopback needs --api_key."
    )
    port: int = flag(8000, "0 takes a free one.")
    api_key: str | None = flag(
        None,
        f"What clients must send. Default: ${API_KEY_VARIABLE}, which the list of processes doesn't show.",
    )
    served_model_name: str | None = flag(
        None, "The model's name in requests. Default: --adapter or --base_model, as given."
    )
    batch_size: int | None = flag(None, "The most completions decoded together. Default: what memory allows.")
    max_requests: int = flag(256, "The most requests that run or wait. Further ones get a 429.")
    max_request_mib: float = flag(16.0, "The largest body of a request, with its images.")
    images: bool = flag(
        True, "Load a vision-language model's vision encoder. Text decodes faster without it."
    )
    max_image_pixels: int | None = flag(None, "Scale larger images down to this. Default: the run's.")

    def __post_init__(self) -> None:
        require_at_least(self, 1, "batch_size", "max_requests")
        require_at_least(self, 1024, "max_image_pixels")
        require_positive(self, "max_request_mib")
        if not 0 <= self.port <= 65535:
            raise InputError(f"--port is {self.port}.", "Give one from 0 to 65535.")
        if self.key is not None and not re.fullmatch("[!-~]+", self.key):
            raise InputError(
                f"The key in --api_key or ${API_KEY_VARIABLE} is empty, or can't be sent in a header.",
                "Give one of ASCII letters, digits and punctuation, with no space.",
            )

    @property
    def key(self) -> str | None:
        return os.environ.get(API_KEY_VARIABLE) if self.api_key is None else self.api_key


@dataclass(frozen=True, kw_only=True)
class ChatSettings(SamplingSettings):
    """Replies"""

    max_new_tokens: int = flag(1024, "The longest reply. The model's context may cut it shorter.")
