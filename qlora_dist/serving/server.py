"""`serve`: takes its port, loads the model, and runs the web server beside the decoding worker until a signal."""

import ipaddress
import logging
import signal
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from qlora_dist.config.commands import InferenceModelSettings
from qlora_dist.config.serving import API_KEY_VARIABLE, ConversationSettings, ServeSettings
from qlora_dist.errors import ExplainedError, InputError
from qlora_dist.runtime.launch import noting_signals
from qlora_dist.serving.app import create_app
from qlora_dist.serving.model import ServedModel, load_served_model
from qlora_dist.serving.worker import DecodingWorker

logger = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 5


def run_server(located: InferenceModelSettings, asked: ConversationSettings, settings: ServeSettings) -> None:
    """Serves until SIGTERM or Ctrl-C. Whatever can be refused is refused before the weights load."""
    name = settings.served_model_name or str(located.adapter or located.base_model)
    with (
        open_listener(settings) as listener,
        load_served_model(
            located,
            asked,
            batch_size=settings.batch_size,
            images=settings.images,
            max_image_pixels=settings.max_image_pixels,
        ) as model,
        noting_signals(signal.SIGINT, signal.SIGTERM) as signals,
    ):
        serve_model(model, name, settings, listener, lambda: not signals)


def open_listener(settings: ServeSettings) -> socket.socket:
    """Listens on --host and --port. A client that connects while the model loads waits."""
    try:
        family, *_, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        if settings.key is None and not ipaddress.ip_address(address[0]).is_loopback:
            raise InputError(
                f"--host {settings.host} lets other machines use the model, and there is no key.",
                f"Set {API_KEY_VARIABLE}, or give --api_key.",
            )
        listener = socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Can't listen on port {settings.port} of {settings.host}: {error}.",
            "Give a free --port, and a --host that is an address of this machine.",
        ) from None
    # Its connections inherit this. Without it, a response's second packet waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve_model(
    model: ServedModel,
    name: str,
    settings: ServeSettings,
    listener: socket.socket,
    goes_on: Callable[[], bool],
) -> None:
    """Decodes in this thread, which loaded the model, while another one speaks HTTP."""
    worker = DecodingWorker(model)
    with ThreadPoolExecutor(1, "prompts") as encoding:
        config = uvicorn.Config(
            create_app(model, name, settings, worker, encoding),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        server = uvicorn.Server(config)
        host, port = listener.getsockname()[:2]
        http = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
        http.start()
        logger.info(f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
        try:
            worker.run(lambda: goes_on() and http.is_alive())
            if not http.is_alive():
                raise ExplainedError("The web server has ended.", "See the error above.")
        finally:
            server.should_exit = True
            while http.is_alive():
                worker.refuse_remaining()
                http.join(0.05)
    worker.refuse_remaining()
