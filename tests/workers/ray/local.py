"""A Ray of our own, which talks only on loopback. It changes its process for good."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

from tests import ROOT

CPUS = 4  # Ray's bookkeeping; the machine may have fewer


@contextlib.contextmanager
def private_home():
    """Settings that Ray reads when it is imported."""
    assert "ray" not in sys.modules
    # Not pytest's folder: the paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        # Without this file Ray asks a cloud's metadata address, even with its statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.update(
            HOME=home,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_ENABLE_AUTO_CONNECT="0",
            PYTHONPATH=os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        )
        yield home


def start(home, cpus=CPUS):
    import ray

    ray.init(
        "local",
        num_cpus=cpus,
        num_gpus=0,
        object_store_memory=100 << 20,
        include_dashboard=False,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=home,
    )


@contextlib.contextmanager
def local_ray(cpus=CPUS):
    with private_home() as home:
        import ray

        start(home, cpus)
        try:
            yield home
        finally:
            ray.shutdown()
