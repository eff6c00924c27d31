"""A strict stand-in for the one-sided part of CANN's llm_datadist, after its documents and source.

It moves real bytes between processes, over TCP. It refuses what the library refuses, and is as
careless as the library where that checks nothing. Tests may queue statuses in `faults`, and read
`calls`.

Where the library's source promises nothing, it does the worst. A failed pull goes on writing until
its link is removed, and for good if that removal fails. A handshake waits for a silent peer for
ever, whatever its timeout. A connection that breaks gives LLM_FAILED, the library's catch-all.

Two ranks have one HCCL link, which takes time to make and carries pulls both ways. A rank that
links while it has none destroys the other's. With HIXL, a link serves only its maker, and a rank
must listen.

Logic device n is physical device n + 4, as in the npu-smi beside this file.
"""

import contextlib
import ctypes
import enum
import ipaddress
import json
import os
import socket
import socketserver
import threading
import time
from collections import defaultdict
from concurrent.futures import Future
from dataclasses import dataclass, field

LLMStatusCode = enum.IntEnum(
    "LLMStatusCode",
    [
        f"LLM_{name}"
        for name in (
            *("SUCCESS", "FAILED", "PARAM_INVALID", "TIMEOUT", "NOT_YET_LINK", "ALREADY_LINK"),
            *("LINK_FAILED", "UNLINK_FAILED", "NOTIFY_PROMPT_UNLINK_FAILED", "PROCESSING_LINK"),
            *("LINK_BUSY", "KV_CACHE_NOT_EXIST", "REPEAT_REQUEST", "FEATURE_NOT_ENABLED"),
            *("CLUSTER_NUM_EXCEED_LIMIT", "EXIST_LINK", "OUT_OF_MEMORY", "DEVICE_MEM_ERROR"),
            *("SUSPECT_REMOTE_ERROR", "UNKNOWN_ERROR", "WAIT_PROCESS_TIMEOUT", "ENGINE_FINALIZED"),
            *("REQUEST_ALREADY_COMPLETED", "DEVICE_OUT_OF_MEMORY", "PREFIX_ALREADY_EXIST"),
            *("PREFIX_NOT_EXIST", "SEQ_LENOVERLIMIT", "NO_FREE_BLOCK", "BLOCKS_OUT_OF_MEMORY"),
        )
    ],
    start=0,
)
LLMRole = enum.IntEnum("LLMRole", "PROMPT DECODER MIX")
Placement = enum.IntEnum("Placement", "HOST DEVICE", start=0)
DataType = enum.Enum("DataType", "DT_INT8 DT_UINT8 DT_FLOAT16 DT_BF16 DT_FLOAT")
_ITEM_BYTES = dict(zip(DataType, (1, 1, 2, 2, 4), strict=True))

# For each call's name, the statuses that its next calls end with.
faults = defaultdict(list)
calls = []
instance = None
_LINKING_S = 0.05


class LLMException(RuntimeError):
    def __init__(self, message, status_code):
        super().__init__(message)
        self.status_code = status_code


def _fail(name, message="failed"):
    raise LLMException(message, LLMStatusCode[f"LLM_{name}"])


def _require(condition, message):
    if not condition:
        _fail("PARAM_INVALID", message)


def _typed(value, kinds, bits=None):
    if type(value) not in kinds:
        raise TypeError(f"{value!r} is not of {kinds}")
    if bits and not 0 <= value < 1 << bits:
        raise ValueError(f"{value} does not fit {bits} bits")
    return value


def _integers(values, kinds=(list, tuple)):
    return [_typed(value, [int], 64) for value in _typed(values, kinds)]


class LLMConfig:
    transfer_backend = ""

    def generate_options(self):
        """An attribute that is misspelt is dropped without a word."""
        options = {}
        for name, option, kind in (
            ("device_id", "ge.exec.deviceId", int),
            ("sync_kv_timeout", "llm.SyncKvCacheWaitTime", int),
            ("listen_ip_info", "llm.listenIpInfo", str),
            ("enable_cache_manager", "llm.EnableCacheManager", bool),
            ("enable_remote_cache_accessible", "llm.EnableRemoteCacheAccessible", bool),
            ("local_comm_res", "llm.LocalCommRes", str),
            ("transfer_backend", "llm.TransferBackend", str),
        ):
            if hasattr(self, name):
                value = _typed(getattr(self, name), [kind])
                options[option] = str(int(value) if kind is bool else value)
        return options


def _ipv4(ip, port):
    try:
        return str(ipaddress.IPv4Address(_typed(ip, [str]))), _typed(port, [int], 16)
    except ipaddress.AddressValueError:
        raise RuntimeError(f"{ip} is not IPv4") from None


class LLMClusterInfo:
    def __init__(self):
        self.remote_cluster_id, self.remote, self.local = None, [], []

    def append_remote_ip_info(self, ip, port):
        self.remote.append(_ipv4(ip, port))

    def append_local_ip_info(self, ip, port):
        self.local.append(_ipv4(ip, port))


@dataclass
class CacheDesc:
    num_tensors: int
    shape: list
    data_type: DataType
    placement: Placement = Placement.DEVICE

    @property
    def block_bytes(self):
        size = _ITEM_BYTES[self.data_type]
        for extent in _integers(self.shape)[1:]:
            size *= extent
        return size

    @property
    def tensor_bytes(self):
        return self.shape[0] * self.block_bytes


@dataclass
class BlocksCacheKey:
    cluster_id: int
    model_id: int = 0


@dataclass
class Cache:
    cache_id: int
    cache_desc: CacheDesc
    tensor_addrs: list
    model_id: int | None
    remote_accessible: bool


@dataclass
class _Link:
    stream: object
    connection: socket.socket
    mutex: threading.Lock = field(default_factory=threading.Lock)
    table: dict | None = None
    dead: bool = False
    # The thread that is writing the latest pull's bytes.
    writer: threading.Thread | None = None
    # With HCCL: the connection on which the peer reads from this rank.
    served: socket.socket | None = None

    def ask(self, *request):
        _send(self.stream, request)
        return json.loads(self.stream.readline() or _hung_up())

    def run(self, work, timeout_s):
        """Raises TimeoutError, and leaves the work running."""
        done = Future()

        def run():
            try:
                done.set_result(work())
            except Exception as error:
                done.set_exception(error)

        self.writer = threading.Thread(target=run, daemon=True)
        self.writer.start()
        done.result(timeout_s)

    def abort(self):
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
        if self.served:
            with contextlib.suppress(OSError):
                self.served.shutdown(socket.SHUT_RDWR)
        if self.writer:
            self.writer.join()
        with contextlib.suppress(OSError), self.connection:
            self.stream.close()


def _hung_up():
    raise ConnectionError


def _send(stream, value, data=b""):
    stream.write(json.dumps(value).encode() + b"\n" + data)
    stream.flush()


def _serve_reads(engine, connection, caches):
    """The source's own code never hears of a read. Only `caches` can be reached."""
    with contextlib.suppress(OSError), connection.makefile("rwb") as stream:
        for line in stream:
            operation, spans = json.loads(line)
            if operation == "table":
                table = {c.model_id: (c.tensor_addrs, c.cache_desc.tensor_bytes) for c in caches}
                _send(stream, table)
                continue
            live = [c for c in caches if c.cache_id in engine.caches]
            ranges = [(a, a + c.cache_desc.tensor_bytes) for c in live for a in c.tensor_addrs]
            inside = all(any(lo <= at <= hi - size for lo, hi in ranges) for at, size in spans)
            _send(stream, inside, b"".join(ctypes.string_at(*span) for span in spans if inside))


class _Peer(socketserver.StreamRequestHandler):
    """Answers a rank that links. With HCCL, this one reads from it on a second connection."""

    disable_nagle_algorithm = True

    def handle(self):
        engine = self.server.engine
        with contextlib.suppress(OSError):
            client, npu, uses_hixl, is_forced, back = json.loads(
                self.rfile.readline() or _hung_up()
            )
            caches = engine.accessible_caches()
            status = "SUCCESS"
            # A link is a communicator of two ranks, and one device is one rank.
            if not engine.can_link() or npu == engine.npu or uses_hixl != engine.uses_hixl:
                status = "LINK_FAILED"
            elif client in engine.links and not (uses_hixl or is_forced):
                status = "ALREADY_LINK"
            elif not uses_hixl:
                engine.destroy(client)
                time.sleep(_LINKING_S)
                reading = socket.create_connection(tuple(back))
                engine.links[client] = _Link(reading.makefile("rwb"), reading, served=self.request)
            _send(self.wfile, [status, engine.cluster_id])
            if status == "SUCCESS":
                _serve_reads(engine, self.request, caches)


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True


class LLMDataDist:
    def __init__(self, role, cluster_id):
        _typed(role, [LLMRole])
        self.cluster_id = _typed(cluster_id, [int], 64)
        self.options = self._server = None
        self.caches, self.links = {}, {}
        self._running_calls = []
        # An unlink holds this while it waits for its link's pull, and every pull needs it to start.
        self.links_mutex = threading.Lock()

    def init(self, options):
        global instance
        if instance is self:
            return
        if instance is not None:
            _fail("FAILED", "a process can have only one instance")
        _require("ge.exec.deviceId" in options, "device_id is required")
        self._timeout_s = int(options.get("llm.SyncKvCacheWaitTime", 1000)) / 1000
        _require(self._timeout_s > 0, "sync_kv_timeout must be above 0")
        default = str(int("llm.LocalCommRes" in options))
        for flag in "llm.EnableCacheManager", "llm.EnableRemoteCacheAccessible":
            _require(options.get(flag, default) == "1", f"one-sided reads need {flag}")
        visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "0").split(",")
        self._physical_id = str(4 + int(visible[int(options["ge.exec.deviceId"])]))
        # The server's id and the device's. With no table, the library finds them itself.
        self.npu = [options.get("llm.listenIpInfo", "").rpartition(":")[0], self._physical_id]
        self.uses_hixl = options.get("llm.TransferBackend") == "hixl"
        if self.uses_hixl:
            _require("llm.listenIpInfo" in options, "HIXL needs listen_ip_info")
            _require(json.loads(options["llm.LocalCommRes"])["version"] == "1.3", "version")
        elif table := options.get("llm.LocalCommRes"):
            self.npu = _read_one_device_table(json.loads(table))
        _raise_fault("init")
        if address := options.get("llm.listenIpInfo"):
            host, _, port = address.rpartition(":")
            self._server = _Server(_ipv4(host, int(port)), _Peer)
            self._server.engine = self
            threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        self.options, instance = options, self

    @property
    def cache_manager(self):
        self._check_started()
        return _CacheManager(self)

    def link_clusters(self, clusters, timeout=3000):
        return self._for_each("link", clusters, timeout, lambda c: self._link(c, timeout))

    def unlink_clusters(self, clusters, timeout=3000, force=False):
        name = "force unlink" if _typed(force, [bool]) else "unlink"
        return self._for_each(name, clusters, timeout, lambda c: self._unlink(c, force))

    def finalize(self):
        global instance
        assert not self._running_calls, "finalize must overlap no other call"
        if instance is self:
            calls.append("finalize")
            for link in self.links.values():
                link.abort()
            self.links.clear()
            self.caches.clear()
            if self._server:
                self._server.shutdown()
                self._server.server_close()
            instance = self.options = None

    def accessible_caches(self):
        return [cache for cache in self.caches.values() if cache.remote_accessible]

    def destroy(self, cluster_id):
        if link := self.links.get(cluster_id):
            with self.links_mutex, link.mutex:
                self.links.pop(cluster_id, None)
                link.abort()

    def can_link(self):
        addresses = [a for cache in self.caches.values() for a in cache.tensor_addrs]
        return self.npu[1] == self._physical_id and not any(a % (2 << 20) for a in addresses)

    @contextlib.contextmanager
    def calling(self, name):
        self._check_started()
        calls.append(name)
        self._running_calls.append(name)
        try:
            yield
        finally:
            self._running_calls.remove(name)

    def _check_started(self):
        if self.options is None:
            raise RuntimeError("init has not been called")

    def _for_each(self, name, clusters, timeout, operation):
        """A cluster that fails does not raise: its status is returned."""
        statuses = []
        with self.calling(name):
            _require(0 < len(_typed(clusters, [list, tuple])) <= 16, "1 to 16 clusters")
            _require(_typed(timeout, [int], 31) > 0, "timeout must be above 0")
            for cluster in clusters:
                _typed(cluster.remote_cluster_id, [int], 64)
                if name == "link" and not self.options.get("llm.LocalCommRes"):
                    _require(cluster.local, "local_ip_info is needed")
                try:
                    _require(name == "force unlink" or len(cluster.remote) == 1, "one address")
                    if name == "force unlink" and faults[name]:
                        # The link is forgotten though its stream could not be aborted.
                        self.links.pop(cluster.remote_cluster_id, None)
                    _raise_fault(name)
                    operation(cluster)
                    statuses.append(LLMStatusCode.LLM_SUCCESS)
                except LLMException as error:
                    statuses.append(error.status_code)
        return max(statuses), statuses

    def _link(self, cluster, timeout_ms):
        is_first = cluster.remote_cluster_id not in self.links
        if self.uses_hixl and not is_first:
            _fail("ALREADY_LINK")
        if len(self.links) >= 512:
            _fail("CLUSTER_NUM_EXCEED_LIMIT")
        _require(self.npu[1] == self._physical_id, "the table names another device")
        self.npu[0] = self.npu[0] or cluster.local[0][0]
        try:
            connection = socket.create_connection(cluster.remote[0], timeout_ms / 1000)
        except OSError as error:
            _fail("TIMEOUT" if isinstance(error, TimeoutError) else "LINK_FAILED")
        connection.settimeout(None)
        link = _Link(connection.makefile("rwb"), connection)
        with socket.create_server((connection.getsockname()[0], 0)) as back:
            try:
                hello = self.cluster_id, self.npu, self.uses_hixl, is_first, back.getsockname()
                status, reported_id = link.ask(*hello)
            except OSError:
                _fail("FAILED")
            if status != "SUCCESS" or not self.can_link():
                _fail("LINK_FAILED" if status == "SUCCESS" else status)
            if self.uses_hixl:
                self.links[cluster.remote_cluster_id] = link  # Whoever has answered.
                return
            link.served, _ = back.accept()
        link.served.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        reads = self, link.served, self.accessible_caches()
        threading.Thread(target=_serve_reads, args=reads, daemon=True).start()
        # Filed under the id that the peer reports, whoever the caller meant.
        self.destroy(reported_id)
        self.links[reported_id] = link

    def _unlink(self, cluster, force):
        assert force, "the other way waits for the peer with no limit"
        self.destroy(cluster.remote_cluster_id)


def _raise_fault(name):
    if faults[name]:
        _fail(faults[name].pop(0).removeprefix("LLM_"))


def _read_one_device_table(table):
    (server,) = table["server_list"]
    (device,) = server["device"]
    _require(table["version"] == ("1.2" if "super_pod_list" in table else "1.0"), "version")
    _require("server_count" not in table and "rank_id" not in device, "not for one device")
    values = server["server_id"], device["device_id"], device["device_ip"]
    _require(all(isinstance(value, str) and value for value in values), "values are strings")
    return [server["server_id"], device["device_id"]]


class _CacheManager:
    def __init__(self, engine):
        self._engine = engine

    def register_blocks_cache(
        self, cache_desc, addrs, blocks_cache_key=None, remote_accessible=None
    ):
        engine = self._engine
        with engine.calling("register"):
            _require(len(_integers(addrs, [list])) == cache_desc.num_tensors, "one for each tensor")
            _require(addrs and all(addrs), "addresses must not be 0")
            _raise_fault("register")
            if remote_accessible is None:
                remote_accessible = cache_desc.placement is Placement.DEVICE
            model_id = blocks_cache_key.model_id if blocks_cache_key else None
            cache = Cache(
                max(engine.caches, default=0) + 1, cache_desc, addrs, model_id, remote_accessible
            )
            descs = [c.cache_desc for c in (*engine.caches.values(), cache)]
            _require(sum(d.num_tensors for d in descs) <= 240, "at most 240 addresses")
            on_device = [d for d in descs if d.placement is Placement.DEVICE]
            _require(sum(d.num_tensors * d.tensor_bytes for d in on_device) <= 50 << 30, "50 GB")
            engine.caches[cache.cache_id] = cache
            return cache

    def unregister_cache(self, cache_id):
        with self._engine.calling("unregister"):
            _require(not self._engine.links, "unlink first")
            self._engine.caches.pop(_typed(cache_id, [int]), None)

    def pull_blocks(self, src_cache_key, dst_cache, src_blocks=(), dst_blocks=(), **kwargs):
        engine = self._engine
        with engine.calling("pull"):
            source, destination = _integers(src_blocks), _integers(dst_blocks)
            _require(source and len(source) == len(destination), "block lists must match")
            _require(max(destination) < dst_cache.cache_desc.shape[0], "destination out of range")
            _require(src_cache_key.cluster_id != engine.cluster_id, "cannot pull from oneself")
            _require(dst_cache.remote_accessible, "the local cache must be accessible too")
            with engine.links_mutex:
                link = engine.links.get(src_cache_key.cluster_id) or _fail("NOT_YET_LINK")

            def read():
                link.table = link.table or link.ask("table", None)  # Read once.
                cache = link.table.get(str(src_cache_key.model_id)) or _fail("KV_CACHE_NOT_EXIST")
                pairs = _tensor_pairs(cache[0], dst_cache.tensor_addrs, kwargs)
                _copy(link, pairs, cache[1], dst_cache.cache_desc, source, destination)

            with link.mutex:
                try:
                    if link.dead or faults["pull"][:1] == ["LLM_TIMEOUT"]:
                        faults["pull"][:1] = []
                        raise TimeoutError
                    _raise_fault("pull")
                    if faults["pull under way"]:
                        with contextlib.suppress(TimeoutError):
                            link.run(read, 0)
                        _raise_fault("pull under way")
                    link.run(read, engine._timeout_s)
                except OSError as error:
                    link.dead = True  # Until it is unlinked.
                    _fail("TIMEOUT" if isinstance(error, TimeoutError) else "FAILED")


def _tensor_pairs(source, destination, options):
    per_layer, sides = options.get("tensor_num_per_layer", 2), []
    for addresses, name in (source, "src_layer_range"), (destination, "dst_layer_range"):
        if (layers := options.get(name)) is not None:
            _require(_typed(layers, [range]).step == 1, "a layer range has step 1")
            _require(len(addresses) % per_layer == 0, "tensor_num_per_layer must divide the count")
            addresses = addresses[layers.start * per_layer : layers.stop * per_layer]
        sides.append(addresses)
    _require(len(sides[0]) == len(sides[1]), "tensor counts differ")
    return list(zip(*sides, strict=True))


def _copy(link, tensor_pairs, source_bytes, desc, source, destination):
    # The destination's stride addresses both sides. Shapes and types are never compared.
    runs, stride = [], desc.block_bytes
    for theirs, ours in zip(source, destination, strict=True):
        if runs and (theirs, ours) == (runs[-1][0] + runs[-1][2], runs[-1][1] + runs[-1][2]):
            runs[-1][2] += 1
        else:
            # Only a run's first is checked.
            _require(theirs * stride < source_bytes, "source out of range")
            runs.append([theirs, ours, 1])
    _require(32 * len(runs) + 16 * len(tensor_pairs) < 2 << 20, "the request is over 2 MiB")
    sizes = [count * stride for _, _, count in runs]
    # If the source is not a whole number of strides, the last run is cut to what is left over.
    sizes[-1] = source_bytes % stride or sizes[-1]
    copies = [
        (their_base + theirs * stride, our_base + ours * stride, size)
        for their_base, our_base in tensor_pairs
        for (theirs, ours, _), size in zip(runs, sizes, strict=True)
    ]
    if not link.ask("read", [(address, size) for address, _, size in copies]):
        _fail("FAILED", "read outside the registered memory")
    for _, address, size in copies:
        if link.stream.readinto((ctypes.c_char * size).from_address(address)) != size:
            _hung_up()
