"""The interceptors' bank with no interceptor, and a gateway in front of it."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.wrappers_pb2 import StringValue
from grpc_reflection.v1alpha import reflection

import semel
from semel_server.gateway.grpc.server import GrpcGateway
from tests.gateway.harness import TIMINGS, on_a_thread, settings_with
from tests.middleware.banks import DEFAULTS, DIRECT, METHODS, service

NO_COOLDOWN = replace(TIMINGS, types_fetch=30, types_cooldown=0)
_ROOMY = [("grpc.max_receive_message_length", -1), ("grpc.so_reuseport", 0)]


def bank_files(methods=METHODS, streams=()):
    """The descriptors of the service `bank`, each after those that it imports."""
    files = {}

    def add(descriptor):
        for imported in descriptor.dependencies:
            add(imported)
        files[descriptor.name] = FileDescriptorProto.FromString(descriptor.serialized_pb)

    for message in [StringValue, *methods.values()]:
        add(message.DESCRIPTOR.file)
    file = FileDescriptorProto(name="bank.proto", dependency=list(files))
    bank = file.service.add(name="bank")
    for name, request in (methods | dict.fromkeys(streams, StringValue)).items():
        bank.method.add(
            name=name,
            input_type=f".{request.DESCRIPTOR.full_name}",
            output_type=".google.protobuf.StringValue",
            client_streaming=name in streams,
            server_streaming=name in streams,
        )
    return [*files.values(), file]


@contextlib.contextmanager
def plain_service(handlers, files=None, port=0, credentials=None, options=()):
    """Gives its port. It has reflection if it is given `files`."""
    server = grpc.server(ThreadPoolExecutor(16), handlers, options=[*_ROOMY, *options])
    if files:
        pool = descriptor_pool.DescriptorPool()
        for file in files:
            pool.Add(file)
        reflection.enable_server_reflection(["bank"], server, pool)
    address = f"127.0.0.1:{port}"
    if credentials:
        port = server.add_secure_port(address, credentials)
    else:
        port = server.add_insecure_port(address)
    server.start()
    try:
        yield port
    finally:
        server.stop(None).wait()


def grpc_gateway(address, port, timings=NO_COOLDOWN, **settings):
    given = {"upstream": f"grpc://127.0.0.1:{port}", "operation": "grpc", "caller_header": "user"}
    if "caller_api_key" in settings:
        del given["caller_header"]
    client = semel.AsyncClient(address, timeout=30)
    return on_a_thread(GrpcGateway(settings_with(**given | settings), client, timings))


@contextlib.contextmanager
def serve_gateway(behavior, address, options):
    """The gateway as one more server for the interceptors' suite. Gives its port."""
    client = semel.AsyncClient(address, timeout=options.pop("timeout", 30))
    options = DEFAULTS | options

    class WithTheSuitesOptions(GrpcGateway):
        """Many of them are functions, which no settings file can hold."""

        def options(self, protection, caller):
            return options

        async def check_client(self):
            """The suite wants the answers of a client that cannot reach Semel."""

    # How long work goes on after its caller has left.
    grace = f"{options['timings'].grace}s"
    with plain_service(service(behavior), bank_files()) as port:
        settings = settings_with(
            upstream=f"grpc://127.0.0.1:{port}", upstream_timeout=grace, upstream_deadline=grace
        )
        with on_a_thread(WithTheSuitesOptions(settings, client, NO_COOLDOWN)) as gateway:
            yield int(gateway.address.rpartition(":")[2])


def through(bank, gateway, closing):
    bank.gateway = gateway
    bank.channel = closing(grpc.insecure_channel(gateway.address, DIRECT))
    return bank
