"""Runs `trainer index --output ray/` on two Ray nodes. It kills the driver early, and a node during the rerun.

Start it with `unshare --net`.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "PAUSE": "0.02", "RAY_num_workers_soft_limit": "1"}
os.environ |= {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "1000"}
from ray.cluster_utils import Cluster  # noqa: E402


def after(units, driver):
    while len(list(Path("ray/.partial").glob("tokenised-*"))) < units:
        assert driver.poll() is None, "the job ended too early"
        time.sleep(0.02)


cluster = Cluster()
try:
    cluster.add_node(num_cpus=1, include_dashboard=False, object_store_memory=10**8)
    doomed = cluster.add_node(num_cpus=1, object_store_memory=10**8)
    command = [sys.executable, "-m", "trainer_core", *sys.argv[1:], f"--ray={cluster.address}"]
    after(2, driver := subprocess.Popen(command))
    driver.kill()
    after(6, driver := subprocess.Popen(command))
    cluster.remove_node(doomed, allow_graceful=False)
    sys.exit(driver.wait())
finally:
    cluster.shutdown()
