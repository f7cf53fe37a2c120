"""A file system that can be filled without harm to the machine."""

import shutil
import subprocess
from pathlib import Path

from pgcluster.cluster import server_account

ROOMY = "25%"  # of the machine's memory, of which only what is written gets used
IN_A_NAMESPACE = ["unshare", "--map-root-user", "--mount"]
HOLDER = f"""
mount -t tmpfs -o size={ROOMY} none "$0" && echo 0 || exit
while read -r size; do mount --options-mode=ignore -o "remount,size=$size" "$0"; echo $?; done
"""


def can_make_disks():
    command = [*IN_A_NAMESPACE, "mount", "-t", "tmpfs", "none", "/tmp"]
    return subprocess.run(command, capture_output=True, **server_account()).returncode == 0


class Disk:
    """Moves a stopped cluster's data to a tmpfs. That is mounted in the private namespace of one
    process and reached through /proc, so it needs no privilege and ends with the test."""

    def __init__(self, cluster):
        self._holder = subprocess.Popen(
            [*IN_A_NAMESPACE, "sh", "-c", HOLDER, cluster.data],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            **server_account(),
        )
        assert self._holder.stdout.readline() == "0\n"
        self.root = Path(f"/proc/{self._holder.pid}/root{cluster.data}")
        subprocess.run(["cp", "-a", cluster.data, self.root], check=True, **server_account())
        cluster.data = self.root / cluster.data.name

    def _resize(self, size):
        print(size, file=self._holder.stdin, flush=True)
        return self._holder.stdout.readline() == "0\n"

    def leave_free(self, size):
        """At most that much. Has no effect if the server uses more in the meantime."""
        usage = shutil.disk_usage(self.root)
        if usage.free > size:
            self._resize(usage.used + size)

    def make_room(self):
        assert self._resize(ROOMY)

    def close(self):
        self._holder.communicate()
