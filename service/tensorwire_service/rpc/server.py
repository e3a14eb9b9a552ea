"""The gRPC listener. It runs on the event loop of the HTTP server, so the two share models, queues and quotas."""

from __future__ import annotations

from functools import partial

import grpc

from tensorwire_engine.core.errors import Unavailable

from ..network import authority
from ..service import Service
from .gate import Gate
from .methods import METHODS

_OPTIONS = {
    "grpc.so_reuseport": 0,  # or a second server would silently share the port
    # Clients may ping at any pace, as behind a load balancer that drops idle connections.
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.max_ping_strikes": 0,
}


class GrpcServer:
    def __init__(self, service: Service) -> None:
        """Call this on the event loop."""
        self._settings, self._gate = service.settings, Gate(service)
        handler, listed = grpc.stream_stream_rpc_method_handler, grpc.method_handlers_generic_handler
        methods = {name: handler(partial(self._gate.unary, method)) for name, method in METHODS.items()}
        handlers = [
            listed("inference.GRPCInferenceService", methods | {"ModelStreamInfer": handler(self._gate.stream)}),
            listed("grpc.health.v1.Health", {"Check": handler(self._gate.health)}),
        ]
        options = _OPTIONS | {"grpc.max_receive_message_length": self._settings.largest_grpc_message}
        self._server = grpc.aio.server(handlers=handlers, options=list(options.items()))

    async def start(self, host: str, port: int) -> str:
        """Returns the address, with the port that was chosen if `port` is 0."""
        try:
            if certificate := self._settings.tls_cert:
                pair = (self._settings.tls_key or certificate).read_bytes(), certificate.read_bytes()
                port = self._server.add_secure_port(authority(host, port), grpc.ssl_server_credentials([pair]))
            else:
                port = self._server.add_insecure_port(authority(host, port))
        except RuntimeError:
            raise Unavailable(f"gRPC cannot listen on {host}, port {port}; its own line above says why") from None
        self._gate.address = host, port
        await self._server.start()
        return authority(host, port)

    def check_paces(self) -> None:
        self._gate.check_paces()

    def drain(self) -> None:
        self._gate.end_streams()

    async def stop(self, seconds: float) -> None:
        """Cancels the calls that are still open after `seconds`."""
        await self._server.stop(seconds)
