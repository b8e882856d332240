"""Running a command, such as one that starts Ray, where it can reach nothing but loopback."""

import os
import shutil
import subprocess

ISOLATED = [
    "unshare",
    "--net",
    "--map-root-user",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]


def can_isolate():
    return bool(shutil.which("unshare")) and not subprocess.run([*ISOLATED, "true"]).returncode


def ray_variables(home):
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")  # or it asks cloud metadata hosts
    return os.environ | {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "RAY_worker_niceness": "0",  # or other processes starve the workers
    }
