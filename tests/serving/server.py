"""A server in this process, on a free port of the loopback."""

import contextlib
import threading
import time
from dataclasses import dataclass

import openai

from qlora_dist.config.commands import InferenceModelSettings
from qlora_dist.config.serving import ConversationSettings, ServeSettings
from qlora_dist.serving.model import ServedModel, load_served_model
from qlora_dist.serving.server import open_listener, serve_model


def user(content):
    return [{"role": "user", "content": content}]


def wait_until(condition):
    end = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < end
        time.sleep(0.01)
    return found


@dataclass
class Server:
    model: ServedModel
    port: int
    client: openai.OpenAI

    def chat(self, messages="Add 1, 2.", **options):
        messages = user(messages) if isinstance(messages, str) else messages
        options = {"model": "tiny", "temperature": 0, "max_tokens": 12} | options
        return self.client.chat.completions.create(messages=messages, **options)


def loaded(**flags):
    located = InferenceModelSettings(dtype="float32", **{name: str(it) for name, it in flags.items()})
    return load_served_model(located, ConversationSettings(), images=True)


@contextlib.contextmanager
def serving(model, **flags):
    settings, done = ServeSettings(port=0, **flags), threading.Event()
    with open_listener(settings) as listener:
        port = listener.getsockname()[1]
        thread = threading.Thread(
            target=serve_model, args=(model, "tiny", settings, listener, lambda: not done.is_set())
        )
        thread.start()
        try:
            with openai.OpenAI(
                base_url=f"http://127.0.0.1:{port}/v1",
                api_key=settings.key or "none",
                max_retries=0,
                timeout=120,
                http_client=openai.DefaultHttpxClient(trust_env=False),
            ) as client:
                yield Server(model, port, client)
        finally:
            done.set()
            thread.join()
