from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as rpc


class Collector(rpc.TraceServiceServicer):
    """Takes spans by OTLP, and keeps each with its service's name."""

    def __init__(self):
        self.spans = []
        self._server = grpc.server(ThreadPoolExecutor(2))
        rpc.add_TraceServiceServicer_to_server(self, self._server)
        self.url = f"http://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def Export(self, request, context):
        for batch in request.resource_spans:
            (name,) = (
                a.value.string_value for a in batch.resource.attributes if a.key == "service.name"
            )
            self.spans += [(name, span) for scope in batch.scope_spans for span in scope.spans]
        return pb.ExportTraceServiceResponse()

    def close(self):
        self._server.stop(0)
