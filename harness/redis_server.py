"""Real Redis servers: one alone, a master under Sentinels, and a cluster."""

import asyncio
import contextlib

import redis

from harness.processes import Process, eventually, free_port


class RedisServer:
    """It keeps nothing on disk, so that a restart wipes it."""

    def __init__(self, folder, *flags, configuration=""):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url)
        self._folder = folder / f"redis-{self.port}"
        self._folder.mkdir()
        (self._folder / "redis.conf").write_text(configuration)
        self._flags = flags
        self.start()

    def start(self):
        command = ["redis-server", self._folder / "redis.conf", *self._flags]
        command += ["--bind", "127.0.0.1", "--port", self.port, "--dir", self._folder]
        command += (
            [] if "--sentinel" in self._flags else ["--save", "", "--repl-diskless-sync-delay", 0]
        )
        self.process = Process(command, self._folder / "redis.log")
        self.process.wait_until(self._answers, 30)

    def _answers(self):
        try:
            return self.client.ping()
        except redis.AuthenticationError:
            return True
        except redis.ConnectionError:
            return False

    def close(self):
        self.client.close()
        self.process.kill()


class MovingName(contextlib.AsyncExitStack):
    """A managed Redis's address. New connections go to `server`, and open ones stay as they are."""

    def __init__(self, server):
        super().__init__()
        self.server = server

    async def __aenter__(self):
        listener = await asyncio.start_server(self._forward, "127.0.0.1", free_port())
        self.callback(listener.close)
        self.url = f"redis://127.0.0.1:{listener.sockets[0].getsockname()[1]}/0"
        return self

    async def _forward(self, reader, writer):
        self.callback(writer.close)
        with contextlib.closing(writer), contextlib.suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.server.port)
            await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))


async def _copy(reader, writer):
    with contextlib.closing(writer):
        while data := await reader.read(1 << 16):
            writer.write(data)


class _Several(contextlib.ExitStack):
    def add(self, *arguments, **options):
        return self.enter_context(contextlib.closing(RedisServer(*arguments, **options)))


def _hosts(servers):
    return ",".join(f"127.0.0.1:{server.port}" for server in servers)


class RedisSentinels(_Several):
    def __init__(self, folder):
        super().__init__()
        self.master = self.add(folder)
        replica = self.add(folder, "--replicaof", "127.0.0.1", self.master.port)
        eventually(lambda: replica.client.info()["master_link_status"] == "up", 30)
        lines = f"sentinel monitor main 127.0.0.1 {self.master.port} 1\n"
        lines += "sentinel down-after-milliseconds main 1000\n"
        sentinel = self.add(folder, "--sentinel", configuration=lines)
        eventually(lambda: sentinel.client.sentinel_master("main")["num-slaves"] == 1, 30)
        # The first Sentinel in the list is one that is down.
        self.url = f"redis+sentinel://127.0.0.1:{free_port()},{_hosts([sentinel])}/main/0"

    def kill_master(self):
        self.master.process.kill()


class RedisCluster(_Several):
    """Three masters, each with a replica if asked."""

    def __init__(self, folder, replicas=False):
        super().__init__()
        buses = [free_port() for _ in range(6 if replicas else 3)]
        flags = "--cluster-enabled", "yes", "--cluster-node-timeout", 1000, "--cluster-port"
        self._folder, self._flags = folder, flags
        self.nodes = nodes = [self.add(folder, *flags, bus) for bus in buses]
        for number, node in enumerate(nodes[:3]):
            slots = range(16384 * number // 3, 16384 * (number + 1) // 3)
            node.client.execute_command("CLUSTER", "ADDSLOTS", *slots)
        for node in nodes[1:]:
            node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, buses[0])
        eventually(lambda: all(self._is_whole(node) for node in nodes), 60)
        for master, replica in zip(nodes, nodes[3:], strict=False):
            replica.client.execute_command(
                "CLUSTER", "REPLICATE", master.client.execute_command("CLUSTER", "MYID")
            )
            eventually(lambda r=replica: r.client.info().get("master_link_status") == "up", 30)
        eventually(lambda: all(self._count(node, b"slave") == len(nodes) - 3 for node in nodes), 30)
        self.url = f"redis+cluster://{_hosts(nodes[:2])}"

    def _count(self, node, word):
        return node.client.execute_command("CLUSTER", "NODES").count(word)

    def _is_whole(self, node):
        is_ok = b"cluster_state:ok" in node.client.execute_command("CLUSTER", "INFO")
        return is_ok and self._count(node, b"master") == len(self.nodes)

    def kill_master(self):
        """The one that holds the workers."""
        self._place_of("{workers}")[1].process.kill()

    def _place_of(self, key):
        slot = self.nodes[0].client.execute_command("CLUSTER", "KEYSLOT", key)
        return slot, self.nodes[slot * 3 // 16384]

    def add_empty_node(self):
        bus = free_port()
        node = self.add(self._folder, *self._flags, bus)
        for other in self.nodes:
            other.client.execute_command("CLUSTER", "MEET", "127.0.0.1", node.port, bus)
        self.nodes.append(node)
        eventually(lambda: all(map(self._is_whole, self.nodes)), 60)
        return node

    @contextlib.contextmanager
    def moving(self, keys, target):
        """Within the block the keys have moved, but their slot has not."""
        slot, source = self._place_of(keys[0])
        source_id, target_id = (
            n.client.execute_command("CLUSTER", "MYID") for n in (source, target)
        )
        target.client.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
        source.client.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        source.client.migrate("127.0.0.1", target.port, keys, 0, 5000)
        yield
        for node in target, source:
            node.client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target_id)
