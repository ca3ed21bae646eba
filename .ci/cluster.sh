#!/bin/sh
# Installs what `make test-cluster` needs on Debian, as root. The tests start their own daemons.
set -eu

missing=
for program in slurmctld slurmd sbatch munged ip nsenter curl mkfs.exfat mount.exfat-fuse fusermount3 rclone; do
    command -v "$program" >/dev/null || missing=yes
done
[ -n "$missing" ] || exit 0

export DEBIAN_FRONTEND=noninteractive
apt-get -o DPkg::Lock::Timeout=300 update -qq
apt-get -o DPkg::Lock::Timeout=300 install -y -qq --no-install-recommends slurmctld slurmd slurm-client munge iproute2 util-linux curl \
    exfatprogs exfat-fuse fuse3 rclone
