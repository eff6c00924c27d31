"""OpenTelemetry spans. Between processes a span travels as a W3C `traceparent` string.

Until `exporting` is entered with an endpoint, nothing is imported and a span costs nothing.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

ENDPOINT_VARIABLE = "KVRELAY_OTLP_ENDPOINT"

_tracers: list[tuple[Any, Any]] = []


@contextlib.contextmanager
def exporting(service: str) -> Iterator[None]:
    """Exports spans under this service's name during the block, if an OTLP endpoint is set."""
    endpoint = os.environ.get(ENDPOINT_VARIABLE)
    if not endpoint:
        yield
        return
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    # Not the global provider, which is vLLM's to set.
    provider = TracerProvider(resource=Resource.create({"service.name": f"kvrelay-{service}"}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint, timeout=2)))
    _tracers.append((provider.get_tracer("kvrelay"), TraceContextTextMapPropagator()))
    try:
        yield
    finally:
        _tracers.pop()
        provider.shutdown()


class Span:
    """A span that starts now, or at the Unix time `start_s`. An empty `parent` starts a trace."""

    def __init__(self, name: str, parent: str, start_s: float | None = None) -> None:
        # The `parent` to give child spans. With tracing off, it is this span's own parent.
        self.traceparent = parent
        self._span: Any = None
        if _tracers:
            tracer, propagator = _tracers[-1]
            context = propagator.extract({"traceparent": parent})
            self._span = tracer.start_span(name, context, start_time=_nanoseconds(start_s))
            own = self._span.get_span_context()
            self.traceparent = f"00-{own.trace_id:032x}-{own.span_id:016x}-{own.trace_flags:02x}"

    def end(
        self, end_s: float | None = None, failed: bool = False, **attributes: str | float
    ) -> None:
        """Ends the span now, or at the Unix time `end_s`. Safe to call twice."""
        if span := self._span:
            from opentelemetry.trace import StatusCode

            self._span = None
            span.set_attributes({f"kvrelay.{k}": v for k, v in attributes.items() if v != ""})
            if failed:
                span.set_status(StatusCode.ERROR)
            span.end(_nanoseconds(end_s))


def trace_id(traceparent: str) -> str:
    """The id by which a trace is looked up. Empty if there is no trace."""
    return traceparent[3:35]


def _nanoseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1e9)
