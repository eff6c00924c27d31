import redis

from tests.support.processes import Process, free_port


class RedisServer:
    """A real redis-server that keeps nothing on disk, so that a restart wipes it."""

    def __init__(self, folder):
        self._folder = folder
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url)
        self.start()

    def start(self):
        command = ["redis-server", "--bind", "127.0.0.1", "--port", self.port]
        command += ["--save", "", "--dir", self._folder]
        self.process = Process(command, self._folder / "redis.log")
        self.process.wait_until(self._answers, 30)

    def _answers(self):
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False

    def close(self):
        self.client.close()
        self.process.kill()
