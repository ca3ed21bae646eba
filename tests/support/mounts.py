"""Real file systems that have neither hard links nor symbolic links."""

import os
import shutil
import subprocess
from contextlib import contextmanager

from support.needs import lacking
from support.runs import wait_for


def _require(*programs):
    if os.geteuid() != 0 or not os.access("/dev/fuse", os.W_OK):
        lacking("mounting needs root and /dev/fuse")
    if missing := [name for name in programs if not shutil.which(name)]:
        lacking(f"{', '.join(missing)} not installed: see .ci/cluster.sh")


def _call(*argv):
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@contextmanager
def exfat(folder):
    """Yields the root of a new exFAT file system, whose image is in `folder`."""
    _require("mkfs.exfat", "mount.exfat-fuse", "losetup")
    image, root = folder / "image", folder / "exfat"
    root.mkdir()
    with image.open("wb") as file:
        file.truncate(1 << 30)
    _call("mkfs.exfat", "--cluster-size=4K", image)
    device = _call("losetup", "--find", "--show", image)
    try:
        _call("mount.exfat-fuse", device, root)
        yield root
    finally:
        subprocess.run(["umount", "--lazy", root])
        _call("losetup", "--detach", device)


class CloudDrive:
    """rclone's mount of the folder `remote`. Like Colab's Drive, it keeps writes in a cache and uploads them later."""

    def __init__(self, folder):
        _require("rclone", "fusermount3")
        self.root, self.remote, self._cache = folder / "drive", folder / "remote", folder / "cache"
        self.root.mkdir()
        self.remote.mkdir()
        self._process = None

    def mount(self, upload_after="1s"):
        cache = ["--vfs-cache-mode=writes", f"--vfs-write-back={upload_after}", f"--cache-dir={self._cache}"]
        self._process = subprocess.Popen(["rclone", "--config=", "--quiet", "mount", self.remote, self.root, *cache])
        wait_for(self.root.is_mount)

    def kill(self):
        """Leaves the mount in place, where it answers that its endpoint is not connected."""
        self._process.kill()
        self._process.wait()

    def disconnect(self):
        """As when the machine goes: whatever has not been uploaded is lost."""
        if self._process:
            self.kill()
            self._process = None
            _call("umount", "--lazy", self.root)
            shutil.rmtree(self._cache, ignore_errors=True)
