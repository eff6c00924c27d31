"""A vLLM plugin that lets a CPU schedule asynchronously, as a GPU does by default."""

import functools


@functools.cache
def register():
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config

    def keeping_async_scheduling(config):
        update(config)
        config.scheduler_config.async_scheduling = True

    CpuPlatform.check_and_update_config = staticmethod(keeping_async_scheduling)


def install(folder):
    """Makes it a plugin of any vLLM that has the folder on its path."""
    (about := folder / "async_cpu-0.dist-info").mkdir(parents=True)
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: async-cpu\nVersion: 0\n")
    entry = f"async_cpu = {__name__}:register"
    (about / "entry_points.txt").write_text(f"[vllm.general_plugins]\n{entry}\n")
    return folder
