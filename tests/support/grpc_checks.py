import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from kvrelay.net import rpc


async def refused(call, code):
    """Returns the error's message."""
    with pytest.raises(grpc.RpcError) as raised:
        await call
    assert raised.value.code() == code
    return raised.value.details()


def assert_healthy_and_reflective(address, service):
    name = f"kvrelay.v1.{service}"
    with rpc.blocking_channel(address) as channel:
        for checked in "", name:
            request = health_pb2.HealthCheckRequest(service=checked)
            status = health_pb2_grpc.HealthStub(channel).Check(request, timeout=10).status
            assert status == health_pb2.HealthCheckResponse.SERVING
        database = ProtoReflectionDescriptorDatabase(channel)
        assert name in database.get_services()
        assert DescriptorPool(database).FindServiceByName(name).methods
